# JAX 0.7.2 with CUDA 12.8.1, cuDNN 9.10.2.21, NCCL 2.27.3 and Python 3.12.15
#
# Written by `imagebuild render` from the matrix and its lock: change those, not this file.
# It builds with a plain `docker build .` under BuildKit. On a closed network, add what applies:
#
#   --secret id=ca,src=FILE       a CA bundle
#   --secret id=netrc,src=FILE    credentials
#   --build-arg NAME=ADDRESS      BASE, APT_MIRROR, PYTHON_INDEX, CONDA_CHANNEL
#   --secret id=mirrors,src=FILE  APT_MIRROR= and PYTHON_INDEX= lines, to stay out of the history

ARG BASE=debian:12-slim


# --- system: the base and the packages that every image has ---

FROM ${BASE} AS system
WORKDIR /workspace
# A compiler for kernels that frameworks generate at run time, and the RDMA libraries for NCCL.
ARG APT_MIRROR
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    --mount=source=scripts/install-apt.sh,target=/imagebuild/install-apt.sh \
    /imagebuild/install-apt.sh ca-certificates g++ ibverbs-providers libgomp1 libibverbs1 librdmacm1


# --- downloads: a stage for each layer, so that images share each download ---

FROM system AS fetch
ARG APT_MIRROR
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    --mount=source=scripts/install-apt.sh,target=/imagebuild/install-apt.sh \
    /imagebuild/install-apt.sh ca-certificates python3-pip
ARG PYTHON_INDEX
ARG CONDA_CHANNEL
COPY scripts/online.sh scripts/fetch.sh scripts/conda_install.py /imagebuild/
WORKDIR /pins
COPY pins/clients.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/online.sh python3 -m pip install --quiet --no-cache-dir --no-deps \
        --require-hashes --requirement clients.txt --target /opt/clients

FROM fetch AS cublas
COPY pins/cublas.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cublas.txt

FROM fetch AS cufft
COPY pins/cufft.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cufft.txt

FROM fetch AS cuda-nvrtc
COPY pins/cuda-nvrtc.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cuda-nvrtc.txt

FROM fetch AS nvjitlink
COPY pins/nvjitlink.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia nvjitlink.txt

FROM fetch AS cusparse
COPY pins/cusparse.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cusparse.txt

FROM fetch AS cusolver
COPY pins/cusolver.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cusolver.txt

FROM fetch AS cuda-nvcc
COPY pins/cuda-nvcc.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cuda-nvcc.txt

FROM fetch AS nvshmem
COPY pins/nvshmem.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia nvshmem.txt

FROM fetch AS cuda-small
COPY pins/cuda-small.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cuda-small.txt

FROM fetch AS cudnn
COPY pins/cudnn.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cudnn.txt

FROM fetch AS nccl
COPY pins/nccl.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia nccl.txt

FROM fetch AS python
COPY pins/python.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh conda python.txt /opt/python

FROM fetch AS python-environment
COPY --from=python /layer/ /

FROM python-environment AS wheel-jax-cuda12-pjrt
COPY pins/wheel-jax-cuda12-pjrt.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-jax-cuda12-pjrt.txt

FROM python-environment AS wheel-jaxlib
COPY pins/wheel-jaxlib.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-jaxlib.txt

FROM python-environment AS wheel-scipy
COPY pins/wheel-scipy.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-scipy.txt

FROM python-environment AS packages
COPY pins/packages.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages packages.txt


# --- stack: plain file trees from the lock, the most widely shared first ---

FROM system AS stack
COPY --from=cublas /layer/ /
COPY --from=cufft /layer/ /
COPY --from=cuda-nvrtc /layer/ /
COPY --from=nvjitlink /layer/ /
COPY --from=cusparse /layer/ /
COPY --from=cusolver /layer/ /
COPY --from=cuda-nvcc /layer/ /
COPY --from=nvshmem /layer/ /
COPY --from=cuda-small /layer/ /
COPY --from=cudnn /layer/ /
COPY --from=nccl /layer/ /
COPY --from=python /layer/ /
COPY --from=wheel-jax-cuda12-pjrt /layer/ /
COPY --from=wheel-jaxlib /layer/ /
COPY --from=wheel-scipy /layer/ /
COPY --from=packages /layer/ /
# Some wheels hold files that are not valid Python, so compileall's status says nothing.
RUN /opt/python/bin/python -I -B -W ignore -m compileall -qq -f -j0 -x '/tests?/' \
    --invalidation-mode checked-hash /opt/python/lib || true


# --- final: whatever must run ---

FROM stack AS final
# Some Kubernetes services mount the driver in /usr/local/nvidia.
ENV PATH=/opt/python/bin:/usr/local/nvidia/bin:$PATH:/opt/user/bin
# A base's own library path is dropped, since it would shadow the wheels.
# PYTHONUSERBASE keeps out the packages of a mounted home.
# LNAME names a uid that has no account, for Python.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    PYTHONUSERBASE=/opt/user \
    UV_CONSTRAINT=/opt/python/constraints.txt \
    LANG=C.UTF-8 \
    LNAME=user
RUN --mount=source=scripts/link-libraries.sh,target=/imagebuild/link-libraries.sh \
    --mount=source=scripts/prepare-for-users.sh,target=/imagebuild/prepare-for-users.sh \
    /imagebuild/link-libraries.sh /opt/python/lib/python3.12/site-packages jaxlib \
    && /imagebuild/prepare-for-users.sh /opt/python/lib/python3.12/site-packages '' ''
RUN --mount=source=pins/constraints.txt,target=/imagebuild/constraints.txt \
    --mount=source=scripts/pip.conf,target=/imagebuild/pip.conf \
    --mount=source=scripts/profile,target=/imagebuild/profile \
    --mount=source=scripts/jupyter_server_config,target=/imagebuild/jupyter_server_config \
    install -D -m 644 /imagebuild/constraints.txt /opt/python/constraints.txt \
    && install -D -m 644 /imagebuild/pip.conf /opt/python/pip.conf \
    && install -D -m 644 /imagebuild/profile /etc/profile.d/imagebuild.sh \
    && install -D -m 644 /imagebuild/jupyter_server_config /etc/jupyter/jupyter_server_config.py
RUN --mount=source=scripts/entrypoint.sh,target=/imagebuild/entrypoint.sh \
    install -D -m 755 /imagebuild/entrypoint.sh /usr/local/bin/imagebuild-entrypoint
ENTRYPOINT ["/usr/local/bin/imagebuild-entrypoint"]
CMD ["bash"]
LABEL org.opencontainers.image.title=jax0.7.2-cuda12.8-py3.12 \
      org.opencontainers.image.description="JAX 0.7.2 with CUDA 12.8.1, cuDNN 9.10.2.21, NCCL 2.27.3 and Python 3.12.15" \
      org.opencontainers.image.version=jax0.7.2-cuda12.8-py3.12 \
      org.opencontainers.image.base.name=debian:12-slim \
      imagebuild.format=1 \
      imagebuild.id=jax0.7.2-cuda12.8-py3.12 \
      imagebuild.framework=jax \
      imagebuild.framework.version=0.7.2 \
      imagebuild.framework.cuda=12.9 \
      imagebuild.cuda=12.8.1 \
      imagebuild.cudnn=9.10.2.21 \
      imagebuild.nccl=2.27.3 \
      imagebuild.python=3.12.15 \
      imagebuild.gpu.architectures="sm_50 sm_60 sm_70 sm_80 sm_90 sm_100 sm_120 compute_120" \
      imagebuild.gpu.lowest-driver=525.60.13 \
      imagebuild.runtime.shm-size=8g \
      imagebuild.runtime.memlock=unlimited \
      imagebuild.runtime.stack=64m \
      imagebuild.runtime.ipc=private \
      imagebuild.runtime.gpus=auto \
      imagebuild.runtime.infiniband=auto \
      imagebuild.libraries="nvidia-cublas-cu12=12.8.4.1 nvidia-cuda-cccl-cu12=12.8.90 nvidia-cuda-cupti-cu12=12.8.90 nvidia-cuda-nvcc-cu12=12.8.93 nvidia-cuda-nvrtc-cu12=12.8.93 nvidia-cuda-runtime-cu12=12.8.90 nvidia-cudnn-cu12=9.10.2.21 nvidia-cufft-cu12=11.3.3.83 nvidia-cusolver-cu12=11.7.3.90 nvidia-cusparse-cu12=12.5.8.93 nvidia-nccl-cu12=2.27.3 nvidia-nvjitlink-cu12=12.8.93 nvidia-nvshmem-cu12=3.9.1" \
      imagebuild.recipe=4f39e9a56ef82267e4c720afb182d3ec1f5578f30b2bee908290eeb3f273e06a \
      imagebuild.recipe.inputs="base=035fbf86 system=dda30098 nvidia=25eb716d python=93ba1101 packages=0a6a5e4b content=3275bb86 runtime=6e603aec targets=cf1cbb66"
