from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Unknown keys are passed over, so a reader opens what a later release wrote in the same schema.

    JSON has no NaN or infinity: they are written as null, so a figure that may not be finite is optional.
    """

    # No defer_build: a late build reads its caller's frame, which can crash Python 3.13.0, and threads would race.
    model_config = ConfigDict(extra="ignore", populate_by_name=True, use_attribute_docstrings=True)
