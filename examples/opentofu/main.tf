# A web server's network, port and public address. docs/clients.md says how to run it.

terraform {
  required_providers {
    openstack = {
      source = "terraform-provider-openstack/openstack"
    }
  }
}

# OS_CLOUD, or the exports of `quantum lab env`, say where the server is.
provider "openstack" {}

variable "external_network" {
  default = "public"
}

variable "name" {
  default = "web"
}

data "openstack_networking_network_v2" "outside" {
  name     = var.external_network
  external = true
}

resource "openstack_networking_network_v2" "web" {
  name = var.name
  tags = [var.name]
}

resource "openstack_networking_subnet_v2" "web" {
  name       = var.name
  network_id = openstack_networking_network_v2.web.id
  cidr       = "10.0.0.0/24"
}

resource "openstack_networking_router_v2" "web" {
  name                = var.name
  external_network_id = data.openstack_networking_network_v2.outside.id
}

resource "openstack_networking_router_interface_v2" "web" {
  router_id = openstack_networking_router_v2.web.id
  subnet_id = openstack_networking_subnet_v2.web.id
}

resource "openstack_networking_secgroup_v2" "web" {
  name = var.name
}

resource "openstack_networking_secgroup_rule_v2" "web" {
  security_group_id = openstack_networking_secgroup_v2.web.id
  direction         = "ingress"
  ethertype         = "IPv4"
  protocol          = "tcp"
  port_range_min    = 443
  port_range_max    = 443
  remote_ip_prefix  = "0.0.0.0/0"
}

resource "openstack_networking_port_v2" "web" {
  name               = var.name
  network_id         = openstack_networking_network_v2.web.id
  security_group_ids = [openstack_networking_secgroup_v2.web.id]

  fixed_ip {
    subnet_id = openstack_networking_subnet_v2.web.id
  }
}

resource "openstack_networking_floatingip_v2" "web" {
  pool = var.external_network
}

resource "openstack_networking_floatingip_associate_v2" "web" {
  floating_ip = openstack_networking_floatingip_v2.web.address
  port_id     = openstack_networking_port_v2.web.id
  depends_on  = [openstack_networking_router_interface_v2.web]
}

output "address" {
  value = openstack_networking_floatingip_v2.web.address
}
