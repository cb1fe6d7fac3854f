# Bakes lameduck and its config into an image.

variable "binary" {
  description = "The lameduck binary, such as dist/lameduck."
  type        = string
}

variable "config_folder" {
  description = "What becomes /etc/lameduck: config.toml, conf.d and steps.d."
  type        = string
}

build {
  sources = ["source.openstack.base"]

  provisioner "shell" {
    inline = ["mkdir -m 700 lameduck-upload lameduck-upload/config"]
  }

  provisioner "file" {
    source      = var.binary
    destination = "lameduck-upload/lameduck"
  }

  provisioner "file" {
    source      = "${var.config_folder}/"
    destination = "lameduck-upload/config"
  }

  # Last, so that the scripts and users that the config names are there to be checked.
  provisioner "shell" {
    script          = "${path.root}/install.sh"
    execute_command = "sudo sh {{ .Path }} lameduck-upload"
  }
}
