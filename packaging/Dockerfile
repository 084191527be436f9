# Build it from the root of the checkout:
#
#     docker build -f packaging/Dockerfile -t shardgate .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
COPY --from=build /installed/bin/shardgate /usr/local/bin/shardgate
# Kubernetes can check runAsNonRoot only against a number.
USER 65532:65532
EXPOSE 27017 9090
ENTRYPOINT ["shardgate"]
CMD ["serve", "--listen=0.0.0.0:27017", "--http=0.0.0.0:9090"]
