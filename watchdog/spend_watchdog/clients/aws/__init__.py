"""AWS. Nothing here imports boto3 until a call is made."""
