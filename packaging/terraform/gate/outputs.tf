output "server_id" {
  description = "The machine's id, known once the probe has passed."
  value       = var.server_id
  depends_on  = [terraform_data.gate, terraform_data.probe]
}
