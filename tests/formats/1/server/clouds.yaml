# For openstack, its SDK and OpenTofu: OS_CLIENT_CONFIG_FILE=<this file> OS_CLOUD=quantum
# The server rewrites this file each time it starts. Edit a copy.
clouds:
  quantum:
    auth_type: v3token
    auth:
      auth_url: "http://127.0.0.1:34055/identity/v3"
      domain_id: default
      token: "qt_5011571200844c90a5f0feee252d27be_4a1c28a349cf4a3faa1f4e8fc79f6498f7ea325d61b063eb"
