"""What runs inside each rank of any trainer."""
