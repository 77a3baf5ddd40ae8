# JAX 0.11.0 with CUDA 13.0.3, cuDNN 9.24.0.43, NCCL 2.30.7 and Python 3.13.16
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

FROM fetch AS nvvm
COPY pins/nvvm.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia nvvm.txt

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

FROM python-environment AS wheel-jax-cuda13-pjrt
COPY pins/wheel-jax-cuda13-pjrt.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-jax-cuda13-pjrt.txt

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
COPY --from=nvvm /layer/ /
COPY --from=cuda-small /layer/ /
COPY --from=cudnn /layer/ /
COPY --from=nccl /layer/ /
COPY --from=python /layer/ /
COPY --from=wheel-jax-cuda13-pjrt /layer/ /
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
    /imagebuild/link-libraries.sh /opt/python/lib/python3.13/site-packages jaxlib \
    && /imagebuild/prepare-for-users.sh /opt/python/lib/python3.13/site-packages '' ''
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
LABEL org.opencontainers.image.title=jax0.11.0-cuda13.0-py3.13 \
      org.opencontainers.image.description="JAX 0.11.0 with CUDA 13.0.3, cuDNN 9.24.0.43, NCCL 2.30.7 and Python 3.13.16" \
      org.opencontainers.image.version=jax0.11.0-cuda13.0-py3.13 \
      org.opencontainers.image.base.name=debian:12-slim \
      imagebuild.format=1 \
      imagebuild.id=jax0.11.0-cuda13.0-py3.13 \
      imagebuild.framework=jax \
      imagebuild.framework.version=0.11.0 \
      imagebuild.framework.cuda=13.0 \
      imagebuild.cuda=13.0.3 \
      imagebuild.cudnn=9.24.0.43 \
      imagebuild.nccl=2.30.7 \
      imagebuild.python=3.13.16 \
      imagebuild.gpu.architectures="sm_75 sm_80 sm_90 sm_100 sm_110 sm_120 compute_120" \
      imagebuild.gpu.lowest-driver=580 \
      imagebuild.runtime.shm-size=8g \
      imagebuild.runtime.memlock=unlimited \
      imagebuild.runtime.stack=64m \
      imagebuild.runtime.ipc=private \
      imagebuild.runtime.gpus=auto \
      imagebuild.runtime.infiniband=auto \
      imagebuild.libraries="nvidia-cublas=13.1.1.3 nvidia-cuda-crt=13.0.88 nvidia-cuda-cupti=13.0.85 nvidia-cuda-nvcc=13.0.88 nvidia-cuda-nvrtc=13.0.88 nvidia-cuda-runtime=13.0.96 nvidia-cudnn-cu13=9.24.0.43 nvidia-cufft=12.0.0.61 nvidia-cusolver=12.0.4.66 nvidia-cusparse=12.6.3.3 nvidia-nccl-cu13=2.30.7 nvidia-nvjitlink=13.0.88 nvidia-nvshmem-cu13=3.4.5 nvidia-nvvm=13.0.88" \
      imagebuild.recipe=72053765c46ba16c9a0dfc3e946034a2a4cd9c70c3e5e4fc5d4b034b7bf0c0b5 \
      imagebuild.recipe.inputs="base=035fbf86 system=dda30098 nvidia=1193cf1c python=b2543ec5 packages=e302921f content=3275bb86 runtime=6e603aec targets=cf1cbb66"
