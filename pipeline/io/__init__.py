"""Files and folders, on a local disk or on S3."""
