# shellcheck shell=sh
# The first process of a container gets no signal that it does not handle.
trap 'exit 0' TERM
echo "$POD $VERSION" >/www/index.html
# A slow start, so that an eviction that does not wait for readiness shows.
sleep 2
httpd -f -p 8080 -h /www &
wait
