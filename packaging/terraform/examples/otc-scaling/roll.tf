# A failed or interrupted roll leaves this resource tainted, so the next apply resumes it.
resource "terraform_data" "roll" {
  triggers_replace = opentelekomcloud_as_group_v1.web.scaling_configuration_id

  # Needs lameduck on PATH. It reads OS_* variables or clouds.yaml, not the provider block.
  provisioner "local-exec" {
    interpreter = ["lameduck", "roll", "otc-scaling", "--group"]
    command     = opentelekomcloud_as_group_v1.web.id
  }

  depends_on = [opentelekomcloud_as_lifecycle_hook_v1.drain]
}
