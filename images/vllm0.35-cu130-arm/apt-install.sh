#!/bin/sh
# apt-install.sh SNAPSHOT PACKAGE...
# Installs from Debian or Ubuntu as it was at SNAPSHOT. Nothing is left that differs between builds.
# `source:NAME` unpacks that package's upstream source into /usr/src/NAME.
# The secret `apt-mirror` names another archive, then optionally a comma and a security archive.
set -eu
snapshot=$1
shift
sources=''
for package; do
  shift
  case $package in source:*) sources="$sources ${package#source:}" ;; *) set -- "$@" "$package" ;; esac
done
# shellcheck source=/dev/null
. /etc/os-release
origin=Debian components=main
[ "$ID" != ubuntu ] || origin=Ubuntu components='main universe'
archive='' security=''
if [ -s /run/secrets/apt-mirror ]; then
  IFS=, read -r archive security </run/secrets/apt-mirror || true
else
  eval "$(apt-config shell archive "Acquire::Snapshots::URI::Origin::$origin" \
    security "Acquire::Snapshots::URI::Override::Label::$origin-Security")"
  if [ -z "$archive" ] && [ "$ID" = debian ]; then
    # Debian 12's apt knows no snapshots, but its official images name theirs in a comment.
    noted=$(sed -n 's|^# \(http.*/debian\)/[0-9TZ]*$|\1|p' /etc/apt/sources.list.d/debian.sources)
    archive=${noted:+$noted/@SNAPSHOTID@} security=${noted:+$noted-security/@SNAPSHOTID@}
  fi
fi
case $ID in debian | ubuntu) ;; *) archive='' ;; esac
if [ -z "$archive" ]; then
  echo "Installing packages takes Debian 12, Ubuntu 22.04 or later, and this is $PRETTY_NAME." >&2
  exit 1
fi

work=$(mktemp -d)
chmod 755 "$work"
mkdir -p "$work/lists/partial" "$work/archives/partial" "$work/none"
entry() {
  for kind in deb ${sources:+deb-src}; do
    echo "$kind [signed-by=/usr/share/keyrings/$ID-archive-keyring.gpg] $1 $2 $components"
  done | sed "s/@SNAPSHOTID@/$snapshot/" >>"$work/sources.list"
}
entry "$archive" "$VERSION_CODENAME"
if [ "$ID" = ubuntu ]; then
  entry "$archive" "$VERSION_CODENAME-updates"
  security=${security:-$archive}
fi
[ -z "$security" ] || entry "$security" "$VERSION_CODENAME-security"
# The base may be newer than the snapshot, and libc6-dev needs exactly its own libc6.
printf 'Package: *\nPin: release o=%s\nPin-Priority: 1001\n' "$origin" >"$work/preferences"
cat >"$work/apt.conf" <<CONF
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "$work/none";
Dir::Etc::Preferences "$work/preferences";
Dir::State::Lists "$work/lists";
Dir::Cache "$work";
Dir::Log "$work";
Acquire::Retries "3";
CONF
case $archive in *@SNAPSHOTID@*) echo 'Acquire::Check-Valid-Until "false";' >>"$work/apt.conf" ;; esac
if [ -s /run/secrets/ca ]; then
  install -m 644 /run/secrets/ca "$work/ca.pem"
  echo "Acquire::https::CaInfo \"$work/ca.pem\";" >>"$work/apt.conf"
fi

export DEBIAN_FRONTEND=noninteractive
# The snapshot services limit their rate, and most releases of apt do not wait for them.
patiently() {
  for pause in 20 60 180 0; do
    apt-get -c "$work/apt.conf" "$@" >"$work/said" 2>&1 && cat "$work/said" && return
    cat "$work/said"
    grep -Eq '^E: Failed to fetch .* (429|503) ' "$work/said" || return 1
    sleep "$pause"
  done
  return 1
}
patiently update --error-on=any
patiently install --yes --no-install-recommends --allow-downgrades "$@"
for name in $sources; do
  (cd "$work" && patiently source --download-only --only-source "$name")
  mkdir "/usr/src/$name"
  tar -xf "$work/${name}_"*.orig.tar.?z -C "/usr/src/$name" --strip-components=1
done
rm -rf "$work" /var/cache/ldconfig/aux-cache /var/cache/debconf/*-old /var/lib/dpkg/*-old \
  /var/log/dpkg.log /var/log/alternatives.log /var/log/fontconfig.log /var/log/apt/*
