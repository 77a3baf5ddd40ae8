# PaddlePaddle 2.6.2 with CUDA 11.8.0, cuDNN 8.9.6.50, NCCL 2.21.5 and Python 3.10.22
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

FROM fetch AS curand
COPY pins/curand.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia curand.txt

FROM fetch AS cuda-nvrtc
COPY pins/cuda-nvrtc.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cuda-nvrtc.txt

FROM fetch AS cusparse
COPY pins/cusparse.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cusparse.txt

FROM fetch AS cusolver
COPY pins/cusolver.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cusolver.txt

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

FROM python-environment AS wheel-paddlepaddle-gpu
COPY pins/wheel-paddlepaddle-gpu.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-paddlepaddle-gpu.txt

FROM python-environment AS packages
COPY pins/packages.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages packages.txt


# --- stack: plain file trees from the lock, the most widely shared first ---

FROM system AS stack
COPY --from=cublas /layer/ /
COPY --from=cufft /layer/ /
COPY --from=curand /layer/ /
COPY --from=cuda-nvrtc /layer/ /
COPY --from=cusparse /layer/ /
COPY --from=cusolver /layer/ /
COPY --from=cuda-small /layer/ /
COPY --from=cudnn /layer/ /
COPY --from=nccl /layer/ /
COPY --from=python /layer/ /
COPY --from=wheel-paddlepaddle-gpu /layer/ /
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
    /imagebuild/link-libraries.sh /opt/python/lib/python3.10/site-packages paddle/libs \
    && /imagebuild/prepare-for-users.sh /opt/python/lib/python3.10/site-packages '' ''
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
LABEL org.opencontainers.image.title=paddle2.6.2-cuda11.8-py3.10 \
      org.opencontainers.image.description="PaddlePaddle 2.6.2 with CUDA 11.8.0, cuDNN 8.9.6.50, NCCL 2.21.5 and Python 3.10.22" \
      org.opencontainers.image.version=paddle2.6.2-cuda11.8-py3.10 \
      org.opencontainers.image.base.name=debian:12-slim \
      imagebuild.format=1 \
      imagebuild.id=paddle2.6.2-cuda11.8-py3.10 \
      imagebuild.framework=paddle \
      imagebuild.framework.version=2.6.2 \
      imagebuild.framework.cuda=11.8 \
      imagebuild.cuda=11.8.0 \
      imagebuild.cudnn=8.9.6.50 \
      imagebuild.nccl=2.21.5 \
      imagebuild.python=3.10.22 \
      imagebuild.gpu.architectures="sm_61 sm_70 sm_75 sm_80 sm_86" \
      imagebuild.gpu.lowest-driver=450.80.02 \
      imagebuild.runtime.shm-size=8g \
      imagebuild.runtime.memlock=unlimited \
      imagebuild.runtime.stack=64m \
      imagebuild.runtime.ipc=private \
      imagebuild.runtime.gpus=auto \
      imagebuild.runtime.infiniband=auto \
      imagebuild.libraries="nvidia-cublas-cu11=11.11.3.6 nvidia-cuda-cupti-cu11=11.8.87 nvidia-cuda-nvrtc-cu11=11.8.89 nvidia-cuda-runtime-cu11=11.8.89 nvidia-cudnn-cu11=8.9.6.50 nvidia-cufft-cu11=10.9.0.58 nvidia-curand-cu11=10.3.0.86 nvidia-cusolver-cu11=11.4.1.48 nvidia-cusparse-cu11=11.7.5.86 nvidia-nccl-cu11=2.21.5 nvidia-nvtx-cu11=11.8.86" \
      imagebuild.recipe=eaaa57699623dadc64aa592a8c5239cdbef411020091b76988f081d6829f3e6c \
      imagebuild.recipe.inputs="base=035fbf86 system=dda30098 nvidia=f38a9e30 python=4540923a packages=41aaa05a content=3275bb86 runtime=6e603aec targets=cf1cbb66"
