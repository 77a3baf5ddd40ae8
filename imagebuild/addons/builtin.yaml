# The built-in add-ons. They have the same keys as those under `define_addons` in a matrix.
# Paths such as /opt/cuda are those of model/layout.py.
define_addons:
  devel:
    nvcc: true
    packages:
      pip: [ninja, setuptools]  # `torch.utils.cpp_extension` compiles with them
    check: >-
      cd /tmp
      && printf '#include <cuda_runtime.h>\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }\n' > k.cu
      && "${CUDA_HOME:-/opt/cuda}/bin/nvcc" k.cu -o k

  deepspeed:
    frameworks: [torch]
    # Its ops compile with -march=native, so they are left to compile on the host that runs them.
    nvcc: true
    packages:
      source:
        - {name: deepspeed, cuda: false, env: {DS_BUILD_OPS: 0}}
    system_packages: {apt: [libaio-dev], dnf: [libaio-devel]}
    # It compiles and loads one CUDA op, for one architecture to save time.
    check: >-
      DS_ACCELERATOR=cuda TORCH_CUDA_ARCH_LIST="${TORCH_CUDA_ARCH_LIST##*;}" python -c
      'from deepspeed.ops.op_builder import AsyncIOBuilder, FusedAdamBuilder;
      assert AsyncIOBuilder().is_compatible(); FusedAdamBuilder().load().multi_tensor_adam'

  apex:
    frameworks: [torch]
    exact_cuda: true
    packages:
      source:
        - name: apex  # the project of this name on PyPI is another one
          git: https://github.com/NVIDIA/apex
          commit: 1bcf66dc11c3f614d6a071b1bb39854189ea3110
          env: {APEX_CPP_EXT: 1, APEX_CUDA_EXT: 1}
          imports: [amp_C, fused_layer_norm_cuda]
    check: python -c 'from apex.optimizers import FusedAdam'

  openmpi:
    packages:
      pip: [mpi4py>=4.1]  # the first release with wheels
    system_packages:
      apt: [libopenmpi-dev, openmpi-bin, openssh-client]
      dnf: [openmpi-devel, openssh-clients, pmix]
    env: {OMPI_ALLOW_RUN_AS_ROOT: 1, OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: 1}
    # The dnf family keeps Open MPI off the default paths.
    steps: >-
      [ ! -d /usr/lib64/openmpi ] || { ln -s /usr/lib64/openmpi/bin/* /usr/local/bin;
      echo /usr/lib64/openmpi/lib > /etc/ld.so.conf.d/openmpi.conf; ldconfig -X; }
    check: >-
      ompi_info | grep -qi pmix && mpirun --oversubscribe -n 2 python -c
      'from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2'

  spark:
    packages:
      source:
        - {name: pyspark, cuda: false}
    system_packages:
      apt: [default-jre-headless, libnss-wrapper, procps]
      dnf: [java-17-openjdk-headless, nss_wrapper, procps-ng]
    env: {SPARK_HOME: /opt/spark, PYSPARK_PYTHON: /opt/python/bin/python}
    steps: ln -s $(python -c 'import pyspark; print(*pyspark.__path__)') /opt/spark
    scripts:
      spark-find-gpus: |
        #!/bin/sh
        # Tells Spark which GPUs this container has. PySpark's package ships no such script.
        indexes=$(nvidia-smi --query-gpu=index --format=csv,noheader | sed 's/.*/"&"/' | paste -sd, -)
        printf '{"name": "gpu", "addresses": [%s]}\n' "$indexes"
    entrypoint: |
      # Hadoop stops if the user has no name.
      if ! getent passwd "$(id -u)" > /dev/null && NSS_WRAPPER_PASSWD=$(mktemp); then
          echo "user:x:$(id -u):$(id -g)::$HOME:/bin/sh" > "$NSS_WRAPPER_PASSWD"
          export NSS_WRAPPER_PASSWD NSS_WRAPPER_GROUP=/etc/group LD_PRELOAD=libnss_wrapper.so
      fi

      # Spark on Kubernetes starts its pods with one of these two words.
      case ${1:-} in
      driver)
          shift
          set -- spark-submit --deploy-mode client \
              --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "$@"
          ;;
      executor)
          set --
          index=0
          while option=$(printenv "SPARK_JAVA_OPT_$index"); do
              set -- "$@" "$option"
              index=$((index + 1))
          done
          set -- java "$@" "-Xmx$SPARK_EXECUTOR_MEMORY" \
              -classpath "${SPARK_CONF_DIR:-$SPARK_HOME/conf}:$SPARK_HOME/jars/*:${SPARK_CLASSPATH:-}:$PWD" \
              org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
              --app-id "$SPARK_APPLICATION_ID" --driver-url "$SPARK_DRIVER_URL" \
              --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \
              --hostname "$SPARK_EXECUTOR_POD_IP" --podName "$SPARK_EXECUTOR_POD_NAME" \
              --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID"
          ;;
      esac
    check: java -version && spark-submit --version

  jupyter:
    packages:
      pip: [jupyterlab]
    check: jupyter lab --version && jupyter kernelspec list | grep -q python3
