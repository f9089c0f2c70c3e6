# From the repository's root: docker build --file deploy/Dockerfile --tag tindra .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# The kernels are chosen when the program starts, so one image suits every processor.
RUN cargo build --release --locked --package tindra-cli

# This has the C library, and the certificates that `hf:` needs.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/tindra /usr/local/bin/tindra
# A number, so that Kubernetes can tell that it is not root.
USER 65532
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/tindra"]
# It refuses to start without TINDRA_TOKEN, unless you add --public.
CMD ["serve", "/mnt/models", "--listen", "0.0.0.0:8080"]
