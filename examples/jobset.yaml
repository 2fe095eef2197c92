# Two nodes with eight GPUs each. A pod takes a whole node, so the mesh does not depend on the
# scheduler: the weights are sharded within each node, and copied across nodes. If they do not fit,
# add dcn_fsdp_parallelism=2.
# Replace the image, the bucket and the job's keys. The three 2s go together, and so do the names in
# the coordinator's address. Run `maxtext prepare` with the same keys first for a large corpus.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: maxtext
spec:
  failurePolicy:
    maxRestarts: 20  # Each restart resumes from the last checkpoint.
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  replicatedJobs:
    - name: workers
      replicas: 1
      template:
        spec:
          completionMode: Indexed  # Gives each pod its rank, as JOB_COMPLETION_INDEX.
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # To finish a step and save it.
              tolerations:
                - key: nvidia.com/gpu
                  operator: Exists
              containers:
                - name: trainer
                  image: YOUR_IMAGE
                  command: [maxtext, train]
                  args:
                    - model_name=qwen3-0.6b
                    - tokenizer_path=Qwen/Qwen3-0.6B
                    - dataset_type=files
                    - train_files=gs://YOUR_BUCKET/corpus
                    - data_cache_dir=gs://YOUR_BUCKET/cache
                    - base_output_directory=gs://YOUR_BUCKET/runs
                    - run_name=first
                    - jax_cache_dir=gs://YOUR_BUCKET/compiled
                    - checkpoint_period_seconds=1800
                  env:
                    - name: JAX_NUM_PROCESSES
                      value: "2"
                    - name: JAX_COORDINATOR_ADDRESS
                      value: maxtext-workers-0-0.maxtext:8476
                    - name: MAXTEXT_JOB_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - name: shared-memory
                      mountPath: /dev/shm
              volumes:
                - name: shared-memory  # NCCL needs more than a container's default of 64 MB.
                  emptyDir:
                    medium: Memory
