"""Object stores: S3, Google Cloud Storage and Azure Blob Storage. Nothing here loads obstore before a request."""
