# For openstack, its SDK and OpenTofu: OS_CLIENT_CONFIG_FILE=<this file> OS_CLOUD=quantum
# The server rewrites this file each time it starts. Edit a copy.
clouds:
  quantum:
    auth_type: v3token
    auth:
      auth_url: "http://127.0.0.1:35093/identity/v3"
      domain_id: default
      token: "qt_c00be34dd7be482b8c927393de9274cb_e1ed57b30bf0c1e37fbef184475f50641951dc598ce9ba00"
