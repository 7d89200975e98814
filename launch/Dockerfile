# The image for `kh-jax launch gke`. The build context holds a kh_jax wheel, and may hold constraints.txt
# and a folder files/, in which the job runs. `launch gke --build` creates that context.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# The extras to install: tpu or cuda, then any others, separated by commas. Both install their accelerator's
# runtime as Python packages, so the base image needs none.
ARG EXTRA=tpu
# constraints.txt is optional. COPY fails on a missing file, but not on a pattern that matches nothing.
COPY kh_jax-*.whl constraints*.txt /job/
RUN touch /job/constraints.txt && pip install --no-cache-dir --constraint /job/constraints.txt "$(echo /job/kh_jax-*.whl)[${EXTRA}]"

# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY . /job/
WORKDIR /job/files
ENTRYPOINT ["python", "-m", "kh_jax"]
