# For openstack, its SDK and OpenTofu: OS_CLIENT_CONFIG_FILE=<this file> OS_CLOUD=quantum
# The server rewrites this file each time it starts. Edit a copy.
clouds:
  quantum:
    auth_type: v3token
    auth:
      auth_url: "http://127.0.0.1:42077/identity/v3"
      domain_id: default
      token: "qt_313e1058e28f44f6b4541a7d21cac341_db663ca5eedc6896fe9bf5482ee3ed259505492d1e6bd7ee"
