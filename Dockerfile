# Both must be Debian, and the runtime's release no older than the builder's. See docs/how-to/deploy.md.
ARG BUILD_IMAGE=rust:1.95.0-slim-bookworm
ARG RUNTIME_IMAGE=debian:12.12-slim
# An image with /usr/local/bin/helm. From any other, Helm's official release is downloaded.
ARG HELM_IMAGE=${RUNTIME_IMAGE}

FROM ${BUILD_IMAGE} AS build
ARG CARGO_PROFILE=release
ENV CARGO_INCREMENTAL=0
WORKDIR /src

# Dependencies get a layer of their own, which a change to the sources leaves alone.
# Cargo reads no manifest whose benchmarks are missing.
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY benches benches
RUN mkdir src && touch src/lib.rs && echo 'fn main() {}' >src/main.rs \
    && cargo build --locked --profile "$CARGO_PROFILE" \
    && cargo clean --locked --profile "$CARGO_PROFILE" --package fleetup \
    && rm -r src

COPY src src
RUN cargo install --locked --profile "$CARGO_PROFILE" --path . --root /out

FROM ${HELM_IMAGE} AS helm
ARG HELM_VERSION=4.2.0
RUN test -x /usr/local/bin/helm || { \
        apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl \
        && platform=linux-$(dpkg --print-architecture) && archive=helm-v$HELM_VERSION-$platform.tar.gz \
        && curl --fail --silent --show-error --location --retry 3 --remote-name-all \
            "https://get.helm.sh/$archive" "https://get.helm.sh/$archive.sha256sum" \
        && sha256sum --check "$archive.sha256sum" \
        && tar -xzf "$archive" -C /usr/local/bin --strip-components 1 "$platform/helm"; \
    }

# It keeps a shell, which credential plugins and `command` checks need, and has tini to reap what they leave behind.
# Git and SSH serve the driver `git`. Git also tells a revert of the fleet file from a stale checkout.
FROM ${RUNTIME_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git openssh-client tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 fleetup \
    && useradd --uid 65532 --gid fleetup --no-log-init --shell /usr/sbin/nologin fleetup \
    && install --directory --owner fleetup --group fleetup --mode 0770 /home/fleetup /var/lib/fleetup
COPY LICENSE /usr/share/doc/fleetup/
COPY --from=helm /usr/local/bin/helm /usr/local/bin/
COPY --from=build /out/bin/fleetup /usr/local/bin/

LABEL org.opencontainers.image.title="fleetup" \
    org.opencontainers.image.description="Upgrades fleets of Kubernetes clusters, safely and unattended" \
    org.opencontainers.image.licenses="Apache-2.0"

# The store is one level inside its volume, so that the daemon makes the folder itself, private, whatever its user.
ENV HOME=/home/fleetup \
    FLEETUP_FLEET=/etc/fleetup/fleet.yaml \
    FLEETUP_STATE=/var/lib/fleetup/state \
    FLEETUP_LISTEN=0.0.0.0:9480
# In numbers, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
WORKDIR /home/fleetup
EXPOSE 9480
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["fleetup", "health"]
ENTRYPOINT ["tini", "--", "fleetup"]
CMD ["run"]
