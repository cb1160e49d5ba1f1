from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Unknown keys are passed over, so a reader opens what a later release wrote in the same schema.

    JSON has no NaN or infinity: they are written as null, so a figure that may not be finite is optional.
    """

    model_config = ConfigDict(extra="ignore", defer_build=True, populate_by_name=True, use_attribute_docstrings=True)
