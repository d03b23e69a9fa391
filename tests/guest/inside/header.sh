# Reads the `# key: value` lines at the top of a check. Sourced on the host and in the guest.

# header CHECK KEY
header() { sed -n "/^[^#]/q; s/^# $2: *//p" "$1"; }

# The seconds after which a check has hung.
time_limit() { header "$1" timeout | grep . || echo 300; }
