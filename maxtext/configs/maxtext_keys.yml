# Every key of MaxText 0.2.4, in one of three kinds. docs/maxtext_keys.md is made from this file.
# The values are MaxText's defaults.

# They act, with MaxText's meaning. schema.py describes them.
acts: [
  adam_b1, adam_b2, adam_eps, adam_eps_root, adam_weight_decay, adamw_mask, add_bos, add_eos,
  async_checkpointing, attention, attention_bias, attention_sink, attention_type,
  attn_logits_soft_cap, base_emb_dim, base_mlp_dim, base_moe_mlp_dim, base_num_decoder_layers,
  base_num_kv_heads, base_num_query_heads, base_output_directory, batch_size, beta_fast, beta_slow,
  capacity_factor, chat_template, chat_template_path, checkpoint_period,
  checkpoint_storage_use_ocdbt, checkpoint_storage_use_zarr3, communication_overlapping_alpha,
  compile_topology, compile_topology_num_slices, compile_xla_flags, compiled_trainstep_file,
  context, data_shuffle_seed, data_template_path, dataset_name, dataset_path,
  dataset_processor_path, dataset_type, dcn_context_parallelism, dcn_data_parallelism,
  dcn_diloco_parallelism, dcn_expert_parallelism, dcn_fsdp_parallelism,
  dcn_fsdp_transpose_parallelism, dcn_pipeline_parallelism, dcn_tensor_parallelism, debug_sharding,
  decode_sampling_nucleus_p, decode_sampling_strategy, decode_sampling_temperature,
  decode_sampling_top_k, decoder_block, decoder_layer_input, diloco_outer_lr, diloco_outer_momentum,
  diloco_sync_period, distill_alpha, distill_alpha_end, distill_alpha_schedule, distill_beta,
  distill_beta_end, distill_beta_schedule, distill_feature_loss_type, distill_layer_indices,
  distill_temperature, distill_temperature_end, distill_temperature_schedule, dpo.algo,
  dpo.dpo_beta, dpo.dpo_label_smoothing, dpo.max_prompt_length, dpo.orpo_lambda, dropout_rate,
  dtype, enable_autocheckpoint, enable_checkpointing, enable_data_shuffling, enable_diloco,
  enable_dropout, enable_goodput_recording, enable_nnx, enable_streaming_diloco, enable_tensorboard,
  enable_wandb, eval_batch_size, eval_data_columns, eval_dataset_name, eval_interval, eval_mode,
  eval_per_device_batch_size, eval_sampling_strategy, eval_split, eval_start_step, eval_steps,
  final_logits_soft_cap, first_num_dense_layers, fused_qkv, gcs_metrics, gdn_conv_kernel_dim,
  gdn_key_head_dim, gdn_num_key_heads, gdn_num_value_heads, gdn_value_head_dim,
  global_parameter_scale, goodput_upload_interval_seconds, grad_dtype, gradient_accumulation_steps,
  gradient_clipping_threshold, grain_eval_files, grain_file_type, grain_num_threads,
  grain_train_files, grain_worker_count, hardware, head_dim, hf_access_token, hf_data_dir,
  hf_eval_files, hf_eval_split, hf_name, hf_path, hf_subset, hf_train_files,
  ici_context_parallelism, ici_data_parallelism, ici_diloco_parallelism, ici_expert_parallelism,
  ici_fsdp_parallelism, ici_fsdp_transpose_parallelism, ici_pipeline_parallelism,
  ici_tensor_parallelism, inhomogeneous_layer_cycle_interval, init_weights_seed, jax_cache_dir,
  jax_distributed_initialization_timeout, key_proj, kv_lora_rank, kv_wa_proj, learning_rate,
  learning_rate_final_fraction, learning_rate_schedule_steps, load_balance_loss_weight,
  load_full_state_path, load_parameters_path, local_rope_max_timescale, log_config, log_period,
  logits_dot_in_fp32, logits_via_embedding, lora.enable_lora, lora.lora_alpha,
  lora.lora_module_path, lora.lora_rank, lora.lora_restore_path, lora.lora_tile_size,
  lora.lora_weight_qtype, lr_schedule_type, matmul_precision, max_num_checkpoints_to_keep,
  max_num_seqs, max_position_embeddings, max_prefill_predict_length, max_target_length,
  metrics_file, mla_kv, mla_q, mlp_activations, mlp_activations_limit, mlp_bias, mlpwi, mlpwi_0,
  mlpwi_1, mlpwo, model_name, moe_mlpwi_0, moe_mlpwi_1, moe_mlpwo, monitor_goodput, mscale,
  mu_dtype, muon_beta, muon_consistent_rms, muon_weight_decay, n_routing_groups, norm_topk_prob,
  normalization_layer_epsilon, normalize_embedding_logits, num_batches,
  num_communication_overlapping_steps, num_diloco_fragments, num_epoch, num_eval_passes,
  num_experts, num_experts_per_tok, num_layers_per_pipeline_stage, num_pipeline_microbatches,
  num_pipeline_repeats, num_slices, num_test_batches, offline_data_dir, opt_type,
  optimizer_memory_host_offload, original_max_position_embeddings, out_proj, override_model_config,
  packing, partial_rotary_factor, penalty_incorrect_answer, penalty_incorrect_format,
  per_device_batch_size, pipeline_parallel_layers, profiler, profiler_steps, prompt, pure_nnx,
  pure_nnx_decoder, q_lora_rank, qk_nope_head_dim, qk_rope_head_dim, qkv_proj, quantization,
  query_proj, query_wa_proj, reasoning_end_token, reasoning_start_token,
  reasoning_start_token_in_prompt, remat_policy, reuse_example_batch, reward_exact_answer,
  reward_exact_format_match, reward_functions, reward_functions_path, reward_partial_format_match,
  reward_white_space_format_match, rl.epsilon_high, rl.grpo_beta, rl.grpo_epsilon, rl.loss_agg_mode,
  rl.loss_algo, rl.num_generations, rl.num_iterations, rollout_micro_batch_size,
  rope_attention_scaling, rope_factor, rope_interleave, rope_linear_scaling_factor,
  rope_max_timescale, rope_min_timescale, rope_truncate, rope_type, rope_use_scale, routed_bias,
  routed_bias_update_rate, routed_scaling_factor, routed_score_func, run_name, sa_block_kv,
  sa_block_kv_compute, sa_block_kv_dkv, sa_block_kv_dkv_compute, sa_block_kv_dq, sa_block_q,
  sa_block_q_dkv, sa_block_q_dq, save_checkpoint_on_completion, save_checkpoint_on_start,
  save_config_to_gcs, scan_layers, sft_train_on_completion_only, shard_optimizer_over_data,
  sharding_tolerance, shardy, shared_experts, skip_first_n_steps_for_profiler,
  skip_jax_distributed_system, skip_step_interval, skip_step_on_spikes, skip_step_scaling_factor,
  sliding_window_size, solution_end_token, solution_start_token, sparse_matmul, steps, stop_strings,
  student_overrides, system_prompt, target_eval_loss, teacher_overrides, test_batch_start_index,
  tokenize_eval_data, tokenize_train_data, tokenizer_path, tokenizer_type, topk_routing_group,
  train_data_columns, train_fraction, train_micro_batch_size, train_split,
  trainable_parameters_mask, trainable_position_size, use_chat_template, use_dpo, use_grpo,
  use_iota_embed, use_post_attn_norm, use_post_ffw_norm, use_qk_norm, use_qk_norm_in_gdn,
  use_sequential_layers, use_sft, use_truncation, use_tunix_gradient_accumulation, v_head_dim,
  value_proj, vocab_size, wandb_project_name, wandb_run_name, warmup_steps_fraction, weight_dtype,
  wsd_decay_steps_fraction, wsd_decay_style, z_loss_multiplier,
]

# They cannot change results or lose data here: accepted at any value, and named once in the log,
# after "Unused, as" and the reason. That a command would then pass is no reason to put a key here.
unused:
  - reason: "they concern only inference"
    keys:
      quantize_kvcache: false
      kv_quant_axis: "heads_and_dkv"
      kv_quant_dtype: "int8"
      mla_naive_kvcache: true
      load_from_prefill_dir: false
      prefill_cache_dir: ""
      autoregressive_decode_assert: ""
      inference_microbenchmark_prefill_lengths: "64,128,256,512,1024"
      inference_microbenchmark_stages: "prefill,generate"
      inference_microbenchmark_loop_iters: 10
      inference_microbenchmark_log_file_path: ""
      inference_microbenchmark_num_samples: [1, 2, 3, 4, 5]
      inference_metadata_file: ""
      inference_server: "MaxtextInterleavedServer"
      prefill_slice: "v5e-16"
      generate_slice: "v5e-16"
      inference_benchmark_test: false
      enable_model_warmup: false
      enable_llm_inference_pool: false
      multi_sampling: false
      return_log_prob: false
      stack_prefill_result_cache: false
      prefill_cache_axis_order: "1,2,0,3"
      ar_cache_axis_order: "1,2,0,3"
      compute_axis_order: "0,1,2,3"
      reshape_q: false
      prometheus_port: 0
      use_ragged_attention: false
      ragged_block_size: 256
      prefill_chunk_size: 256
      use_chunked_prefill: false
      enable_prefix_caching: false
      prefix_caching_hbm_byte: 10000000000
      prefix_caching_dram_byte: 100000000000
      vllm_hf_config_path: ""
      vllm_hf_overrides: {}
      vllm_additional_config: {}
      sharding_strategy: null
  - reason: "completions are drawn on the training mesh, with no second server"
    keys:
      chips_per_vm: 4
      use_pathways: true
      use_pathways_reshard: true
      trainer_devices_fraction: 0.5
      sampler_devices_fraction: 0.5
      num_trainer_slices: -1
      num_samplers_slices: -1
      rollout_data_parallelism: -1
      rollout_tensor_parallelism: 1
      rollout_expert_parallelism: 1
      inference_replicas: 1
      inference_devices_per_replica: 4
      load_checkpoint_only_once: false
      kv_cache_buffer: 256
      hbm_utilization_vllm: 0.72
      swap_space_vllm_gb: 2
      enable_dp_attention: false
      enable_expert_parallel: false
      async_scheduling: true
      max_num_batched_tokens: null
      use_standalone_converter: false
      use_weight_converter: false
      weight_sync_debug: false
      log_weight_sync_time: false
      vllm_load_format: "dummy"
      debug_converter: false
      gcs_debug_path: ""
      enable_tunix_perf_metrics: false
      rl.use_agentic_rollout: false
      rl.max_concurrency: 256
      rl.reshard_chunk_size: null
  - reason: "the report has sample completions"
    keys:
      debug: false
      eval_corr_lst: false
      eval_make_lst: false
  - reason: "the built-in reward compares answers as text and as numbers, without math_verify"
    keys:
      math_verify_timeout: 120
      math_verify_num_procs: null
  - reason: "they only tune MaxText's attention kernels"
    keys:
      sa_use_fused_bwd_kernel: false
      sa_bwd_dkv_megacore: false
      sa_q_layout: "HEAD_DIM_MINOR"
      sa_k_layout: "HEAD_DIM_MINOR"
      sa_v_layout: "HEAD_DIM_MINOR"
      use_splash_scheduler: false
      ring_scan_unroll: 1
      sa_fuse_reciprocal: true
      sa_use_base2_exp: true
      local_sa_block_q: null
      local_sa_block_kv: null
      local_sa_block_kv_compute: null
      local_sa_block_q_dkv: null
      local_sa_block_kv_dkv: null
      local_sa_block_kv_dkv_compute: null
      local_sa_block_q_dq: null
      local_sa_block_kv_dq: null
      local_sa_use_fused_bwd_kernel: null
      local_sa_q_layout: null
      local_sa_k_layout: null
      local_sa_v_layout: null
      local_use_splash_scheduler: null
      local_sa_fuse_reciprocal: null
      local_sa_use_base2_exp: null
      use_max_logit_estimate: -1
      cost_estimate_flops_fwd: -1
      cost_estimate_flops_bwd: -1
      dq_reduction_steps: 0
      enable_padding_causal_mask: true
      use_tokamax_splash: false
      use_jax_splash: false
      force_q_layout: false
  - reason: "attention's scores and softmax are always in float32"
    keys:
      float32_qk_product: false
      float32_logits: false
  - reason: "a router's scores, and the sum of a token's experts, are always in float32"
    keys:
      float32_gate_logits: false
      float32_weight_sum: true

  - reason: "our kernels take any number of documents in a row"
    keys:
      max_segments_per_seq: -1
  - reason: "the loss is always computed in tiles, which are sized for the device"
    keys:
      num_vocab_tiling: 1
      vocab_tiling_ag_once: false
  - reason: "it is left to the compiler to fuse the MLP's projections"
    keys:
      fused_mlp: false
  - reason: "quantisation always goes through Qwix"
    keys:
      use_qwix_quantization: false
  - reason: "they only tune how MaxText computes its layers and pipelines"
    keys:
      mla_qk_head_chunk_size: 0
      megablox: true
      num_moe_token_chunks: 1
      moe_chunk_barrier: false
      use_custom_sort_vjp: true
      use_ring_of_experts: false
      num_moe_emb_chunks: 0
      moe_dispatch_no_expert_sharding: false
      use_ragged_sort: false
      use_gather_mosaic_kernel: false
      ragged_gather_fallback: false
      ragged_gather_reduce_fallback: false
      ragged_gather_cost_estimate_flops: -1
      ragged_gather_reduce_cost_estimate_flops: -1
      ragged_gather_cost_estimate_bytes_accessed: -1
      ragged_gather_reduce_cost_estimate_bytes_accessed: -1
      wi_tile_fwd_batch_seq: 512
      wi_tile_fwd_embed_dim: 1024
      wi_tile_fwd_mlp_dim: 1024
      wi_tile_dlhs_batch_seq: 512
      wi_tile_dlhs_embed_dim: 1024
      wi_tile_dlhs_mlp_dim: 1024
      wi_tile_drhs_batch_seq: 512
      wi_tile_drhs_embed_dim: 1024
      wi_tile_drhs_mlp_dim: 1024
      wo_tile_fwd_batch_seq: 512
      wo_tile_fwd_embed_dim: 1024
      wo_tile_fwd_mlp_dim: 1024
      wo_tile_dlhs_batch_seq: 512
      wo_tile_dlhs_embed_dim: 1024
      wo_tile_dlhs_mlp_dim: 1024
      wo_tile_drhs_batch_seq: 512
      wo_tile_drhs_embed_dim: 1024
      wo_tile_drhs_mlp_dim: 1024
      merge_gating_gmm: false
      use_tokamax_gmm: false
      use_gmm_v2: false
      moe_fsdp_use_two_stage_all_gather: false
      shard_exp_on_fsdp: false
      use_2d_fsdp_sharding: false
      use_batch_split_schedule: false
      batch_split_factor: 1
      pipeline_delay_activation_forwarding: false
      pipeline_fsdp_ag_once: false
      pipeline_fsdp_ag_per_repeat: false
      scan_pipeline_iterations: true
      scan_pipeline_repeats: false
      scan_layers_per_stage: false
      set_remat_policy_on_pipeline_iterations: true
      set_remat_policy_on_layers_per_stage: false
      use_sliced_mla_proj: false
      gdn_chunk_size: 64
      use_mhc_pallas_kernel: false
      mhc_pallas_kernel_fwd_block_size: 256
      mhc_pallas_kernel_bwd_block_size: 128
      ragged_sort_use_single_sparsecore: false
      log_moe_bias_norms: false
  - reason: "our blocks have no such value for remat_policy=custom to keep"
    keys:
      indexer_cutoff_threshold: "remat"
      kv_proj: "remat"
      engram: "remat"
      remat_policy_for_vit: "minimal"
  - reason: "remat_policy=custom keeps attention's output under the key context"
    keys:
      attention_out: "remat"
  - reason: "context parallelism chooses its own exchange, and always balances it"
    keys:
      context_parallel_load_balance: true
      context_parallel_strategy: "all_gather"
      context_parallel_reorder_strategy: "auto"
  - reason: "they only tune how devices are placed, and how work is sent to them"
    keys:
      replicate_quant_scale: false
      te_comm_gemm_overlap: "disabled"
      shard_mode: "auto"
      check_vma: false
      dense_fsdp_use_two_stage_all_gather: false
      max_inflight_computations: 2
      custom_mesh: ""
      allow_split_physical_axes: false
      optimize_mesh_for_tpu_v6e: false
      remove_size_one_mesh_axis_from_type: true
  - reason: "they only tune MaxText's data pipelines"
    keys:
      expansion_factor_real_data: -1.0
      grain_per_worker_buffer_size: 1
      grain_prefetch_buffer_size: 500
      grain_worker_count_eval: 1
      grain_per_worker_buffer_size_eval: 1
      grain_ram_budget_mb: 1024
      grain_num_threads_eval: 16
      grain_prefetch_buffer_size_eval: 500
      grain_data_source_max_workers: 16
      grain_index_storage_option: null
  - reason: "the whole data set is shuffled, and any run resumes on any number of hosts"
    keys:
      grain_shuffle_buffer_size: 100
      grain_use_elastic_iterator: false
  - reason: "an evaluation's short last batch is always padded"
    keys:
      generate_padding_batch_eval: false
  - reason: "they only tune how checkpoints are written and read"
    keys:
      enable_single_replica_ckpt_restoring: false
      checkpoint_storage_target_data_file_size_bytes: 2147483648
      checkpoint_storage_concurrent_gb: 96
      enable_orbax_v1: false
  - reason: "nothing is sent to a cloud dashboard"
    keys:
      managed_mldiagnostics: false
      managed_mldiagnostics_on_demand_profiling: true
      managed_mldiagnostics_run_group: ""
      managed_mldiagnostics_region: ""
      managed_mldiagnostics_storage_path: ""
      enable_pathways_goodput: false
      monitor_step_time_deviation: true
      step_deviation_interval_seconds: 30
      enable_gcp_goodput_metrics: true
      enable_gcp_step_deviation_metrics: true
      report_heartbeat_metric_for_gcp_monitoring: false
      heartbeat_reporting_interval_in_seconds: 5
      report_performance_metric_for_gcp_monitoring: false
      use_vertex_tensorboard: false
      vertex_tensorboard_project: ""
      vertex_tensorboard_region: ""
      enable_checkpoint_cloud_logger: false
  - reason: "the profiler takes one trace, with JAX's own options"
    keys:
      upload_all_profiler_results: false
      hide_profiler_step_metric: false
      profile_cleanly: true
      profile_periodically_period: -1
      enable_tpu_profiling_options: false
      tpu_num_chips_to_profile_per_task: 1
      tpu_num_sparse_core_tiles_to_trace: 1
      tpu_num_sparse_cores_to_trace: 2
      enable_jax_profiler: false
      jax_profiler_port: 9999
      xprof_tpu_power_trace_level: 0
      xprof_e2e_enable_fw_throttle_event: false
      xprof_e2e_enable_fw_power_level_event: false
      xprof_e2e_enable_fw_thermal_event: false
      profile_power_events: false
  - reason: "they only make output for debugging; XLA_FLAGS=--xla_dump_to=DIR dumps the programs"
    keys:
      record_internal_nn_metrics: 0
      jax_debug_log_modules: ""
      dump_hlo: false
      dump_step: -1
      dump_hlo_local_dir: "/tmp/xla_dump/"
      dump_hlo_delete_local_after: true
      dump_hlo_gcs_dir: ""
      dump_hlo_local_module_name: "jit_train_step"
      dump_hlo_module_name: "jit_train_step"
      dump_hlo_xla_flags: ""
      dump_hlo_upload_all: false
      dump_jaxpr: false
      dump_jaxpr_local_dir: "/tmp/jaxpr_dump/"
      dump_jaxpr_delete_local_after: true
      dump_jaxpr_gcs_dir: ""
      max_checkify: false
      collect_stack_trace: false  # These three are from releases before 0.2.4.
      stack_trace_to_cloud: false
      stack_trace_interval_seconds: 600
  - reason: "only MaxText's other tools read them"
    keys:
      force_unroll: false
      max_corpus_chars: 10000000
      write_estimator_result: false

# They would change a run's results, its safety or the memory that it needs, and we lack them:
# accepted at the default, and refused at any other value, with what to do instead. Those under
# at_any_value are no inputs of MaxText's training jobs, so even their defaults would mislead.
refused:
  - lacks: "Pathways"
    instead: "run one process on each host, as under XPK without Pathways"
    keys:
      colocated_python_checkpointing: false
      colocated_python_data_input: false
      enable_single_controller: false
      subslice_shape: ""
      elastic_enabled: false
      elastic_backup_kind: "snapshot"
      elastic_timeout_seconds: 300
      elastic_max_retries: 10
      elastic_min_slice_count: -1
  - lacks: "emergency or multi-tier checkpoints"
    instead: "save more often with checkpoint_period or checkpoint_period_seconds; SIGTERM always
      saves"
    keys:
      enable_multi_tier_checkpointing: false
      multi_tier_checkpointing_backup_interval_minutes: null
      multi_tier_checkpointing_backup_interval_steps: null
      mtc_data_parallelism: 0
      enable_emergency_checkpoint: false
      local_checkpoint_directory: ""
      local_checkpoint_period: 0
      use_replicator_service: false
      replicator_backup_interval_minutes: 0
  - lacks: "continuous checkpoints"
    instead: "checkpoint_period_seconds saves by the clock"
    keys:
      enable_continuous_checkpointing: false
  - lacks: "folder for checkpoints that are to be deleted"
    instead: "max_num_checkpoints_to_keep deletes them, and without it all are kept"
    keys:
      checkpoint_todelete_subdir: null
      checkpoint_todelete_full_path: null
  - lacks: "conversion of checkpoints"
    instead: "load_parameters_path takes a Hugging Face folder or a hub name as it is"
    keys:
      checkpoint_conversion_fn: null
      source_checkpoint_layout: "orbax"
      convert_checkpoint_if_possible: false
  - lacks: "other layer axis in checkpoints"
    instead: "scan_layers=False stores each layer apart"
    keys:
      param_scan_axis: 1
  - lacks: "way to train on past a loss that is not finite"
    instead: "skip_step_on_spikes=True skips the steps that often lead to one"
    keys:
      abort_on_nan_loss: true
      abort_on_inf_loss: true
  - lacks: "images, video or audio"
    instead: "train a text model on text"
    keys:
      train_image_column: "image"
      eval_image_column: "image"
      default_prompt: ""
      dtype_mm: "float32"
      image_size_for_vit: 896
      posemb_type_for_vit: "learn"
      hidden_size_for_vit: 1408
      intermediate_size_for_vit: 5632
      num_attention_heads_for_vit: 16
      num_channels_for_vit: 3
      tile_size_for_vit: 336
      patch_size_for_vit: 14
      conv_stride_for_vit: 14
      num_hidden_layers_for_vit: 34
      projector_input_dim_for_vit: 4096
      projector_output_dim_for_vit: 4096
      rope_theta_for_vit: 10000
      vision_output_dim_for_vit: 4096
      pixel_shuffle_ratio_for_vit: 0.5
      projector_dropout_for_vit: 0.0
      spatial_merge_size_for_vit: 2
      out_hidden_size_for_vit: 512
      temporal_patch_size_for_vit: 2
      num_position_embeddings_for_vit: 1024
      deepstack_visual_indexes_for_vit: []
      d_model_for_audio: 256
      encoder_attention_heads_for_audio: 4
      encoder_ffn_dim_for_audio: 512
      encoder_layers_for_audio: 2
      attention_dropout_for_audio: 0.0
      activation_dropout_for_audio: 0.0
      activation_function_for_audio: "gelu"
      num_mel_bins_for_audio: 128
      max_source_positions_for_audio: 1500
      scale_embedding_for_audio: true
      n_window_for_audio: 50
      n_window_infer_for_audio: 800
      conv_chunksize_for_audio: 500
      downsample_hidden_size_for_audio: 256
      output_dim_for_audio: 512
      num_conv_layers_for_audio: 3
      max_timescale_for_audio: 10000.0
      max_sample_len_for_audio: 10000
      attention_for_vit: "dot_product"
      use_multimodal: false
      use_audio: false
      freeze_vision_encoder_params: true
      freeze_audio_encoder_params: true
      image_path: ""
      video_path: ""
      audio_path: ""
      image_placeholder: "<|image|>"
      video_placeholder: "<|video|>"
      audio_placeholder: "<|audio|>"
      use_audio_in_video: false
      video_max_grid_t: null
      video_max_grid_h: null
      video_max_grid_w: null
      max_num_images_per_example: -1
      vision_output_length: -1
      use_mrope: false
      mrope_section: [24, 20, 20]
      position_id_per_seconds: 25
      vision_encoder_block: "none"
      vision_projector_type: "default"
      vision_connector_num_layers: 2
      vision_connector_hidden_size: 0
      vision_connector_activation: "gelu"
      vision_connector_use_bias: true
  - lacks: "way to throttle the network"
    instead: "limit it yourself, with a tool such as tc"
    keys:
      dcn_bandwidth_limit: ""
      dcn_bandwidth_burst: "10mb"
      dcn_bandwidth_latency: "50ms"
      dcn_bandwidth_interface: "eth0"
  - lacks: "such mesh axis"
    instead: "ici_context_parallelism splits the tokens, and ici_tensor_parallelism the heads"
    keys:
      dcn_sequence_parallelism: 1
      dcn_context_usp_ulysses_parallelism: 1
      dcn_context_autoregressive_parallelism: 1
      dcn_tensor_sequence_parallelism: 1
      dcn_autoregressive_parallelism: 1
      ici_sequence_parallelism: 1
      ici_context_usp_ulysses_parallelism: 1
      ici_context_autoregressive_parallelism: 1
      ici_tensor_sequence_parallelism: 1
      ici_autoregressive_parallelism: 1
      ici_tensor_transpose_parallelism: 1
      dcn_tensor_transpose_parallelism: 1
  - lacks: "sharding rules but its own"
    instead: "size the mesh with the ici_* and dcn_* keys; debug_sharding=True shows the result"
    keys:
      override_logical_axis_rules: false
      custom_mesh_and_rule: ""
      mesh_axes: ["diloco", "data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "context_autoregressive", "tensor", "tensor_sequence", "expert", "autoregressive"]
      logical_axis_rules:
        - ["circular_repeats", []]
        - ["activation_embed_and_logits_batch", ["data", "stage", "fsdp", "fsdp_transpose", "expert"]]
        - ["activation_embed_and_logits_batch_sequence", ["data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "expert"]]
        - ["activation_vocab", ["tensor", "tensor_sequence"]]
        - ["activation_vocab", ["tensor"]]
        - ["activation_vocab", "tensor_sequence"]
        - ["vocab", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["embed_vocab", ["fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "expert"]]
        - ["activation_batch_attn", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["activation_input_length_attn", ["tensor_sequence", "context"]]
        - ["activation_heads", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["activation_kv_heads", ["tensor", "tensor_sequence"]]
        - ["activation_length_attn", ["context", "context_usp_ulysses"]]
        - ["activation_q_length", ["context", "context_usp_ulysses"]]
        - ["activation_kv_length", []]
        - ["activation_embed_attn", ["tensor"]]
        - ["activation_kv", ["tensor", "tensor_sequence"]]
        - ["activation_kv_batch", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["activation_kv_head_dim", ["tensor", "tensor_sequence"]]
        - ["heads", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["q_heads", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["kv_heads", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["qkv", []]
        - ["kv", []]
        - ["kv_head_dim", []]
        - ["q_lora", ["fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "expert"]]
        - ["q_lora", ["fsdp", "context", "context_usp_ulysses", "expert"]]
        - ["q_lora_up_proj", []]
        - ["kv_lora", ["fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "expert"]]
        - ["kv_lora", ["fsdp", "context", "context_usp_ulysses", "expert"]]
        - ["kv_lora_up_proj", []]
        - ["activation_batch_moe", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["activation_length_moe", ["context", "context_usp_ulysses"]]
        - ["activation_norm_length_moe", ["tensor_sequence", "context", "context_usp_ulysses"]]
        - ["activation_embed_moe", ["tensor"]]
        - ["activation_mlp_moe", ["tensor", "tensor_sequence"]]
        - ["activation_exp", ["expert"]]
        - ["exp", "expert"]
        - ["mlp_moe", ["fsdp_transpose", "tensor", "tensor_sequence", "autoregressive"]]
        - ["embed_moe", ["fsdp", "fsdp_transpose", "context", "context_usp_ulysses"]]
        - ["embed_moe", ["fsdp", "context", "context_usp_ulysses"]]
        - ["activation_mlp", ["tensor", "tensor_sequence"]]
        - ["activation_batch", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["activation_length", ["context", "context_usp_ulysses"]]
        - ["activation_norm_length", ["tensor_sequence", "context", "context_usp_ulysses"]]
        - ["activation_embed", ["tensor"]]
        - ["activation_stage", "stage"]
        - ["mlp", ["fsdp_transpose", "tensor", "tensor_sequence", "autoregressive"]]
        - ["gdn_head", ["fsdp_transpose", "tensor", "tensor_sequence", "autoregressive"]]
        - ["embed", ["fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "expert"]]
        - ["embed", ["fsdp", "context", "context_usp_ulysses", "expert"]]
        - ["norm", ["tensor"]]
        - ["layers", "stage"]
        - ["diloco", "diloco"]
        - ["engram_dim", ["tensor"]]
        - ["dense_layers", []]
        - ["moe_layers", []]
        - ["local_layers", []]
        - ["mhc", []]
        - ["prefill_activation_length", ["context", "context_usp_ulysses"]]
        - ["prefill_activation_norm_length", ["tensor_sequence", "context", "context_usp_ulysses"]]
        - ["activation_prefill_kv_batch", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["decode_batch", ["data", "fsdp", "fsdp_transpose", "expert"]]
        - ["decode_length", []]
        - ["cache_heads", ["autoregressive", "tensor", "tensor_sequence"]]
        - ["paged_kv_heads", ["tensor"]]
        - ["cache_batch_prefill", []]
        - ["cache_batch", []]
        - ["cache_heads_none", []]
        - ["cache_kv", []]
        - ["cache_sequence", []]
        - ["num_pages", []]
        - ["tokens_per_page", []]
        - ["paged_kv_head_dim_size", []]
        - ["mlp_no_fsdp", ["tensor", "tensor_sequence", "autoregressive"]]
        - ["exp_with_fsdp", "fsdp"]
      data_sharding: [["data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses", "context_autoregressive", "tensor", "tensor_sequence", "expert", "autoregressive"]]
      input_data_sharding_logical_axes: ["activation_embed_and_logits_batch", "activation_norm_length"]
      context_sharding: "context"
      ulysses_context_sharding: "context_usp_ulysses"
      custom_mesh_and_rule_for_eval: ""
      logical_axis_rules_for_eval: []
  - lacks: "weights in host memory"
    instead: "optimizer_memory_host_offload=True and remat_policy=minimal_offloaded move the rest
      there"
    keys:
      parameter_memory_host_offload: false
  - lacks: "internal topologies"
    instead: "name one with compile_topology"
    keys:
      internal_compile: false
      internal_compile_num_devices: -1
  - lacks: "such way to route tokens, or to lay out experts"
    instead: "docs/experts.md has the ways that it does have"
    keys:
      padded_base_moe_mlp_dim: null
      ragged_buffer_factor: -1.0
      moe_expert_input_dim: -1
      use_random_routing: false
      first_num_hash_layers: 0
      interleave_moe_layer_step: 1
      prefuse_moe_weights: false
      fuse_expert_scales: false
  - lacks: "multi-token prediction"
    instead: "train on the next token alone"
    keys:
      mtp_num_layers: 0
      mtp_loss_scaling_factor: 0.1
      mtp_eval_target_module: 0
  - lacks: "QK-clip"
    instead: "use_qk_norm=True bounds the scores of a new model"
    keys:
      use_qk_clip: false
      qk_clip_threshold: 100.0
  - lacks: "other precision for activations and logits"
    instead: "activations follow dtype, and logits are always in float32"
    keys:
      activations_in_float32: false
      cast_logits_to_fp32: true
  - lacks: "other quantisation, or sparsity"
    instead: "quantization=int8 and quantization=fp8 take their scales afresh from each tensor"
    keys:
      constant_bound_config: ""
      checkpoint_is_quantized: false
      save_quantized_params_path: ""
      experimental_sa_quant_q_fp8: false
      experimental_sa_quant_k_fp8: false
      quant_cfg_path: ""
      use_manual_quantization: false
      weight_quantization_calibration_method: "absmax"
      act_quantization_calibration_method: "absmax"
      bwd_quantization_calibration_method: "absmax"
      quantization_local_shard_count: -1
      weight_sparsity_n: null
      weight_sparsity_m: null
      weight_sparsity_update_step: 10
      weight_sparsity_start_step: 50
  - lacks: "conversion of adapters, or serving of several"
    instead: "lora.lora_restore_path loads one adapter, PEFT's or ours, as it is"
    keys:
      lora_input_adapters_path: ""
      hf_lora_adapter_path: ""
  - lacks: "batch size that grows"
    instead: "resume the run with a larger per_device_batch_size"
    keys:
      enable_rampup_batch_size: false
      per_device_batch_size_start: 4.0
      per_device_batch_size_increment: 2.0
      global_rampup_samples: 500
  - lacks: "mixture files"
    instead: "give the weights in grain_train_files, as in 'a*,0.3;b*,0.7'"
    keys:
      grain_train_mixture_config_path: ""
  - lacks: "other way to pack rows"
    instead: "documents are laid end to end and split, or cut with use_truncation=True"
    keys:
      grain_packing_type: "first_fit"
  - lacks: "training on padding"
    instead: "the last short batch is trained on, and num_epoch repeats the data"
    keys:
      generate_padding_batch_train: false
  - lacks: "reader of OLMo's index files"
    instead: "give the text or its token ids with dataset_type=files"
    keys:
      olmo_index_path: ""
      olmo_path_remap_from: ""
      olmo_path_remap_to: ""
      olmo_apply_ngram_filter: true
  - lacks: "formatting functions, as it runs no code for a data set"
    instead: "`maxtext sft` reads the usual layouts of conversations, and chat_template_path renders
      them"
    keys:
      formatting_func_path: ""
      formatting_func_kwargs: null
  - lacks: "mode for generating"
    instead: "run `maxtext generate` or `maxtext chat`"
    keys:
      model_call_mode: ""
  - lacks: "block diffusion"
    instead: "train on the next token"
    keys:
      causal_block_size: 32
      training_objective: "causal_lm"
      block_diffusion_mask_id: -1
      block_diffusion_min_noise: 0.001
      block_diffusion_logit_alignment: "same_position"
      block_diffusion_canvas_policy: "all_masked"
  - lacks: "completions from older weights, or agents"
    instead: "`maxtext rl` draws each batch from the newest weights; system_prompt opens its chats"
    keys:
      rl.off_policy_steps: 0
      inference_rollouts: 1
      rl.system_prompt: ""
  - lacks: "other sampling for an evaluation"
    instead: "eval_sampling_strategy chooses among MaxText's three"
    keys:
      generation_configs.greedy.eval_temperature: 0.01
      generation_configs.greedy.eval_top_k: 1
      generation_configs.greedy.eval_top_p: 1.0
      generation_configs.standard.eval_temperature: 0.7
      generation_configs.standard.eval_top_k: 50
      generation_configs.standard.eval_top_p: 0.95
      generation_configs.liberal.eval_temperature: 0.85
      generation_configs.liberal.eval_top_k: 2000
      generation_configs.liberal.eval_top_p: 1.0
    at_any_value: [generation_configs]
  - lacks: "reward for an answer that is nearly right"
    instead: "write it as one of reward_functions"
    keys:
      reward_ratio_guess_to_answer_high: 0.0
      reward_ratio_guess_to_answer_low: 0.0
  - lacks: "learning to initialise a student"
    instead: "trainable_parameters_mask chooses what a student trains"
    keys:
      learn_to_init_mode: false
      lti_use_general_linear_map: false
      distill_weights_copy_map: null
      distill_student_weights_share_map: null
      attn_module_name: null
      lti_layer_indices: null
      student_params_to_update: null
  - lacks: "such key, whose value MaxText too works out and overwrites"
    instead: "give the keys that it follows from, such as base_emb_dim or per_device_batch_size"
    at_any_value: [
      emb_dim, mlp_dim, moe_mlp_dim, num_decoder_layers, num_kv_heads, num_query_heads,
      num_diloco_replicas, ici_parallelism, dcn_parallelism, using_pipeline_parallelism,
      num_target_devices, global_batch_size_to_train_on, global_batch_size_to_eval_on,
      global_batch_size_to_load, global_batch_size_to_load_eval, micro_batch_size_to_train_on,
      micro_batch_size_to_eval_on, checkpoint_dir, metrics_dir, tensorboard_dir,
      managed_mldiagnostics_dir, rampup_end_step, tensors_on_device, tensors_to_offload,
      global_batch_size_to_load_start, global_batch_size_to_load_increment,
      rampup_samples_per_increment_to_load,
    ]
  - lacks: "such rotary embedding"
    instead: "rope_type and rope_scaling give Llama's, YaRN and the linear one"
    keys:
      use_untrainable_positional_embedding: false
      nope_layer_interval: -1
      global_rope_max_timescale: -1
      global_rope_proportion: 0.25
      local_rope_proportion: 1.0
      rope_pairwise: false
  - lacks: "such layer"
    instead: "take one of the families in docs/models.md"
    keys:
      dense_init_scale: 1.0
      attention_output_dim: -1
      global_head_dim: 0
      global_num_kv_heads: 0
      share_kv_projections: false
      chunk_attn_window_size: 0
      v_norm_with_scale: true
      qk_norm_with_scale: true
      hidden_size_per_layer_input: 0
      vocab_size_per_layer_input: 0
      num_kv_shared_layers: 0
      use_double_wide_mlp: false
      moba: false
      moba_chunk_size: 1024
      moba_topk: 8
      use_indexer: false
      indexer_head_dim: 128
      indexer_n_heads: 64
      indexer_topk: 2048
      indexer_use_approx_top_k: false
      indexer_approx_top_k_recall: 0.95
      indexer_mask_exact_topk: true
      indexer_sparse_training: false
      indexer_loss_scaling_factor: 0.0
      o_lora_rank: 0
      o_groups: 0
      compress_ratios: []
      compressed_rope_max_timescale: 160000
      temperature_tuning: false
      mhc_expansion_rate: 1
      sinkhorn_iterations: 20
      enable_mhc_lite: false
      engram_layers: []
      engram_max_ngram_size: 3
      engram_num_heads: 8
      engram_head_dim: 1280
      engram_vocab_bases: []
      engram_kernel_size: 4
      engram_seed: 0
