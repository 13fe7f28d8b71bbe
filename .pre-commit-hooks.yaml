- id: attnc-check
  name: attnc check --locked
  description: Plan each changed spec, and fail if its lock file is missing or stale.
  entry: attnc check --locked
  language: python
  files: \.kv(\.lock)?$
  require_serial: true

- id: attnc-fmt
  name: attnc fmt
  description: Give .kv files the standard layout.
  entry: attnc fmt
  language: python
  files: \.kv$
