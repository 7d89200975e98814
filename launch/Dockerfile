# The image for `kh-jax launch gke`. The build context holds a kh_jax wheel, and may hold constraints.txt
# and a folder files/, in which the job runs. `launch gke --build` makes one.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

# tpu or cuda, and any further extras after a comma. Either of the two brings its runtime as Python packages, so the base image needs none.
ARG EXTRA=tpu
# A pattern may match nothing.
COPY kh_jax-*.whl constraints*.txt /job/
RUN touch /job/constraints.txt && pip install --no-cache-dir --constraint /job/constraints.txt "$(echo /job/kh_jax-*.whl)[${EXTRA}]"

# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY . /job/
WORKDIR /job/files
ENTRYPOINT ["python", "-m", "kh_jax"]
