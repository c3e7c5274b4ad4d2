# docs/service.md says how to run it, and how far it has been checked.
FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv
RUN python3 -m venv /opt/halfbyte
ENV PATH=/opt/halfbyte/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY requirements.txt .
RUN pip install --index-url "$TORCH_INDEX" "$(grep '^torch==' requirements.txt)"
ARG EXTRA=""
COPY . .
RUN HALFBYTE_REQUIRE_NATIVE=1 pip install ".${EXTRA:+[$EXTRA]}"

FROM base
RUN useradd --uid 1000 --create-home --home-dir /var/lib/halfbyte halfbyte && chmod 755 /var/lib/halfbyte
COPY --from=build /opt/halfbyte /opt/halfbyte
# Models and chats then lie in the volume.
ENV PATH=/opt/halfbyte/bin:$PATH HOME=/var/lib/halfbyte XDG_DATA_HOME=/var/lib
USER 1000
WORKDIR /var/lib/halfbyte
VOLUME /var/lib/halfbyte
EXPOSE 7860
ENTRYPOINT ["halfbyte"]
CMD ["--host", "0.0.0.0"]
