//! Finds servers that a Terraform plan would remove undrained.
