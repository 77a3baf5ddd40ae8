# PyTorch 2.8.0 with CUDA 12.8.1, cuDNN 9.10.2.21, NCCL 2.27.3 and Python 3.12.15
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

FROM fetch AS cusparselt
COPY pins/cusparselt.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh nvidia cusparselt.txt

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

FROM python-environment AS wheel-torch
COPY pins/wheel-torch.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-torch.txt

FROM python-environment AS wheel-triton
COPY pins/wheel-triton.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages wheel-triton.txt

FROM python-environment AS packages
COPY pins/packages.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages packages.txt

FROM fetch AS nvcc
COPY pins/nvcc.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh conda nvcc.txt /opt/nvcc


# --- stack: plain file trees from the lock, the most widely shared first ---

FROM system AS stack
COPY --from=cublas /layer/ /
COPY --from=cufft /layer/ /
COPY --from=curand /layer/ /
COPY --from=cuda-nvrtc /layer/ /
COPY --from=nvjitlink /layer/ /
COPY --from=cusparse /layer/ /
COPY --from=cusolver /layer/ /
COPY --from=cusparselt /layer/ /
COPY --from=cuda-small /layer/ /
COPY --from=cudnn /layer/ /
COPY --from=nccl /layer/ /
COPY --from=python /layer/ /
COPY --from=wheel-torch /layer/ /
COPY --from=wheel-triton /layer/ /
COPY --from=packages /layer/ /
# Some wheels hold files that are not valid Python, so compileall's status says nothing.
RUN /opt/python/bin/python -I -B -W ignore -m compileall -qq -f -j0 -x '/tests?/' \
    --invalidation-mode checked-hash /opt/python/lib || true


# --- final: whatever must run ---

FROM stack AS prepared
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
    /imagebuild/link-libraries.sh /opt/python/lib/python3.12/site-packages torch/lib \
    && /imagebuild/prepare-for-users.sh /opt/python/lib/python3.12/site-packages '' ''
RUN --mount=source=pins/constraints.txt,target=/imagebuild/constraints.txt \
    --mount=source=scripts/pip.conf,target=/imagebuild/pip.conf \
    --mount=source=scripts/profile,target=/imagebuild/profile \
    --mount=source=scripts/jupyter_server_config,target=/imagebuild/jupyter_server_config \
    install -D -m 644 /imagebuild/constraints.txt /opt/python/constraints.txt \
    && install -D -m 644 /imagebuild/pip.conf /opt/python/pip.conf \
    && install -D -m 644 /imagebuild/profile /etc/profile.d/imagebuild.sh \
    && install -D -m 644 /imagebuild/jupyter_server_config /etc/jupyter/jupyter_server_config.py
ARG APT_MIRROR
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    --mount=source=scripts/install-apt.sh,target=/imagebuild/install-apt.sh \
    /imagebuild/install-apt.sh libaio-dev libopenmpi-dev openmpi-bin openssh-client
COPY --from=nvcc /layer/ /
RUN --mount=source=scripts/make-cuda-home.sh,target=/imagebuild/make-cuda-home.sh \
    /imagebuild/make-cuda-home.sh
ENV CUDA_HOME=/opt/cuda \
    CUDAARCHS="80;90"
ENV PATH=/opt/cuda/bin:$PATH

FROM python-environment AS tools-deepspeed
COPY pins/tools-deepspeed.txt .
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    /imagebuild/fetch.sh packages tools-deepspeed.txt

FROM prepared AS compile-deepspeed
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0"
COPY --from=tools-deepspeed /layer/opt/python /opt/tools
ENV PATH=/opt/tools/bin:$PATH
ENV PYTHONPATH=/opt/tools/lib/python3.12/site-packages
ENV DS_BUILD_OPS=0
ARG PYTHON_INDEX
COPY pins/source-deepspeed.txt /source.txt
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    --mount=source=scripts/online.sh,target=/imagebuild/online.sh \
    --mount=source=scripts/compile-wheel.sh,target=/imagebuild/compile-wheel.sh \
    /imagebuild/online.sh /imagebuild/compile-wheel.sh --no-binary :all: --require-hashes -r /source.txt

FROM prepared AS final
COPY --from=compile-deepspeed /layer/ /
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0"
ARG FORCE_CUDA=1
ENV OMPI_ALLOW_RUN_AS_ROOT=1 \
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
ARG PYTHON_INDEX
RUN --mount=type=secret,id=ca,mode=0444 --mount=type=secret,id=netrc --mount=type=secret,id=mirrors,mode=0444 \
    --mount=source=scripts/online.sh,target=/imagebuild/online.sh \
    ["/imagebuild/online.sh", "sh", "-ec", "[ ! -d /usr/lib64/openmpi ] || { ln -s /usr/lib64/openmpi/bin/* /usr/local/bin; echo /usr/lib64/openmpi/lib > /etc/ld.so.conf.d/openmpi.conf; ldconfig -X; }"]
RUN --mount=source=scripts/entrypoint.sh,target=/imagebuild/entrypoint.sh \
    install -D -m 755 /imagebuild/entrypoint.sh /usr/local/bin/imagebuild-entrypoint
ENTRYPOINT ["/usr/local/bin/imagebuild-entrypoint"]
CMD ["bash"]
ONBUILD ARG TORCH_CUDA_ARCH_LIST="8.0;9.0"
ONBUILD ARG FORCE_CUDA=1
LABEL org.opencontainers.image.title=torch2.8.0-cuda12.8-py3.12-deepspeed-openmpi \
      org.opencontainers.image.description="PyTorch 2.8.0 with CUDA 12.8.1, cuDNN 9.10.2.21, NCCL 2.27.3 and Python 3.12.15" \
      org.opencontainers.image.version=torch2.8.0-cuda12.8-py3.12-deepspeed-openmpi \
      org.opencontainers.image.base.name=debian:12-slim \
      imagebuild.format=1 \
      imagebuild.id=torch2.8.0-cuda12.8-py3.12-deepspeed-openmpi \
      imagebuild.framework=torch \
      imagebuild.framework.version=2.8.0 \
      imagebuild.framework.cuda=12.8 \
      imagebuild.cuda=12.8.1 \
      imagebuild.cudnn=9.10.2.21 \
      imagebuild.nccl=2.27.3 \
      imagebuild.python=3.12.15 \
      imagebuild.gpu.architectures="sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120" \
      imagebuild.gpu.lowest-driver=525.60.13 \
      imagebuild.gpu.targets="[\"A100\", \"H800\"]" \
      imagebuild.runtime.shm-size=8g \
      imagebuild.runtime.memlock=unlimited \
      imagebuild.runtime.stack=64m \
      imagebuild.runtime.ipc=private \
      imagebuild.runtime.gpus=auto \
      imagebuild.runtime.infiniband=auto \
      imagebuild.libraries="nvidia-cublas-cu12=12.8.4.1 nvidia-cuda-cupti-cu12=12.8.90 nvidia-cuda-nvrtc-cu12=12.8.93 nvidia-cuda-profiler-api-cu12=12.8.90 nvidia-cuda-runtime-cu12=12.8.90 nvidia-cudnn-cu12=9.10.2.21 nvidia-cufft-cu12=11.3.3.83 nvidia-cufile-cu12=1.13.1.3 nvidia-curand-cu12=10.3.9.90 nvidia-cusolver-cu12=11.7.3.90 nvidia-cusparse-cu12=12.5.8.93 nvidia-cusparselt-cu12=0.7.1 nvidia-nccl-cu12=2.27.3 nvidia-nvjitlink-cu12=12.8.93 nvidia-nvtx-cu12=12.8.90" \
      imagebuild.addons="deepspeed openmpi" \
      imagebuild.compiled="{\"deepspeed\": []}" \
      imagebuild.tests="[\"python -c 'import accelerate, tensorboardX'\"]" \
      imagebuild.packages="accelerate tensorboardx" \
      imagebuild.recipe=5344bc881e15f612b9e947dd65224c242c1ac6adcd641f0a36e580f2f308de88 \
      imagebuild.recipe.inputs="base=035fbf86 system=dda30098 nvidia=d60c9f95 python=93ba1101 packages=4679b6f8 content=6943af41 runtime=6e603aec targets=34297062"
