# docker build --tag tokenmill --build-arg EXTRAS=s3 .
# docker run --volume "$PWD:/work" --user "$(id -u)" tokenmill run corpus/ --workspace workspace
FROM python:3.12-slim
ARG EXTRAS

WORKDIR /opt/tokenmill
COPY . .
# pip compiles the kernels and the bytecode. `warm` fails the build if a kernel is still missing.
RUN pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}" && tokenmill warm

WORKDIR /work
RUN useradd --create-home --uid 1000 tokenmill && chown 1000 .
USER 1000
ENTRYPOINT ["tokenmill"]
