output "cloud_config" {
  description = "A #cloud-config that installs lameduck, for user_data or as the last part of a multipart one."
  value       = local.cloud_config

  precondition {
    condition     = alltrue([for path, text in local.texts : startswith(text, "#!") if dirname(path) == "/etc/lameduck/steps.d"])
    error_message = "Each file in steps.d must start with a #! line, such as #!/bin/sh."
  }
}

output "base64gzip" {
  description = "The same, compressed, for arguments that take base64."
  value       = base64gzip(local.cloud_config)
}
