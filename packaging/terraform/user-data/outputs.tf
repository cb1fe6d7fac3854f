output "cloud_config" {
  description = "A #cloud-config that installs lameduck, for user_data or as the last part of a multipart one."
  value       = local.cloud_config

  precondition {
    condition     = length(local.not_scripts) == 0
    error_message = "Each file in steps.d must start with a #! line, such as #!/bin/sh. These do not: ${join(", ", local.not_scripts)}."
  }
}

output "base64gzip" {
  description = "The same, compressed, for arguments that take base64."
  value       = base64gzip(local.cloud_config)
}
