# The keys of MaxText 0.2.4 that do not act here.

# They concern only its inference server: accepted at any value, and listed as unused.
unused:
  - quantize_kvcache
  - kv_quant_axis
  - kv_quant_dtype
  - mla_naive_kvcache
  - max_prefill_predict_length
  - load_from_prefill_dir
  - prefill_cache_dir
  - autoregressive_decode_assert
  - inference_microbenchmark_prefill_lengths
  - inference_microbenchmark_stages
  - inference_microbenchmark_loop_iters
  - inference_microbenchmark_log_file_path
  - inference_microbenchmark_num_samples
  - inference_metadata_file
  - inference_server
  - prefill_slice
  - generate_slice
  - inference_benchmark_test
  - enable_model_warmup
  - enable_llm_inference_pool
  - multi_sampling
  - return_log_prob
  - stack_prefill_result_cache
  - prefill_cache_axis_order
  - ar_cache_axis_order
  - compute_axis_order
  - reshape_q
  - prometheus_port
  - use_ragged_attention
  - ragged_block_size
  - prefill_chunk_size
  - use_chunked_prefill
  - enable_prefix_caching
  - prefix_caching_hbm_byte
  - prefix_caching_dram_byte
  - vllm_hf_config_path
  - vllm_hf_overrides
  - vllm_additional_config

# They tune its TPU attention kernel, and ours is tuned for the chip: treated in the same way.
kernel_tuning:
  - sa_use_fused_bwd_kernel
  - local_sa_block_q
  - local_sa_block_kv
  - local_sa_block_kv_compute
  - local_sa_block_q_dkv
  - local_sa_block_kv_dkv
  - local_sa_block_kv_dkv_compute
  - local_sa_block_q_dq
  - local_sa_block_kv_dq
  - local_sa_use_fused_bwd_kernel

# Cloud services that are on by default there: also accepted when switched off.
cloud:
  - managed_mldiagnostics_on_demand_profiling
  - monitor_step_time_deviation
  - enable_gcp_goodput_metrics
  - enable_gcp_step_deviation_metrics

# Accepted at these values, which are its defaults, and refused at any other.
defaults:
  override_logical_axis_rules: false
  lora_input_adapters_path: ""
  hf_lora_adapter_path: ""
  enable_continuous_checkpointing: false
  enable_single_replica_ckpt_restoring: false
  checkpoint_todelete_subdir: null
  checkpoint_todelete_full_path: null
  force_unroll: false
  checkpoint_storage_target_data_file_size_bytes: 2147483648
  checkpoint_storage_concurrent_gb: 96
  enable_orbax_v1: false
  checkpoint_conversion_fn: null
  source_checkpoint_layout: "orbax"
  colocated_python_checkpointing: false
  constant_bound_config: ""
  activations_in_float32: false
  replicate_quant_scale: false
  quant_cfg_path: ""
  checkpoint_is_quantized: false
  save_quantized_params_path: ""
  model_call_mode: ""
  use_qwix_quantization: false
  use_manual_quantization: false
  weight_quantization_calibration_method: "absmax"
  act_quantization_calibration_method: "absmax"
  bwd_quantization_calibration_method: "absmax"
  quantization_local_shard_count: -1
  weight_sparsity_n: null
  weight_sparsity_m: null
  weight_sparsity_update_step: 10
  weight_sparsity_start_step: 50
  te_comm_gemm_overlap: "disabled"
  dense_init_scale: 1.0
  attention_output_dim: -1
  global_head_dim: 0
  global_num_kv_heads: 0
  mlp_activations_limit: -1.0
  cast_logits_to_fp32: true
  float32_qk_product: false
  float32_logits: false
  mla_qk_head_chunk_size: 0
  float32_weight_sum: true
  float32_gate_logits: false
  mtp_num_layers: 0
  mtp_loss_scaling_factor: 0.1
  mtp_eval_target_module: 0
  num_experts: 1
  num_experts_per_tok: 1
  megablox: true
  sparse_matmul: true
  capacity_factor: -1.0
  num_moe_token_chunks: 1
  moe_chunk_barrier: false
  ragged_buffer_factor: -1.0
  moe_expert_input_dim: -1
  base_moe_mlp_dim: -1
  load_balance_loss_weight: 0.0
  use_random_routing: false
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
  norm_topk_prob: false
  moe_fsdp_use_two_stage_all_gather: false
  shard_exp_on_fsdp: false
  use_2d_fsdp_sharding: false
  first_num_dense_layers: 0
  shared_experts: 0
  routed_scaling_factor: 1.0
  routed_score_func: ""
  routed_bias: false
  routed_bias_update_rate: 0.0
  mlp_bias: false
  n_routing_groups: -1
  first_num_hash_layers: 0
  topk_routing_group: -1
  use_batch_split_schedule: false
  batch_split_factor: 1
  inhomogeneous_layer_cycle_interval: 1
  num_layers_per_pipeline_stage: 1
  num_pipeline_repeats: -1
  pipeline_parallel_layers: -1
  num_pipeline_microbatches: -1
  pipeline_delay_activation_forwarding: false
  pipeline_fsdp_ag_once: false
  pipeline_fsdp_ag_per_repeat: false
  scan_pipeline_iterations: true
  scan_pipeline_repeats: false
  scan_layers_per_stage: false
  set_remat_policy_on_pipeline_iterations: true
  set_remat_policy_on_layers_per_stage: false
  indexer_cutoff_threshold: "remat"
  moe_mlpwi_0: "remat"
  moe_mlpwi_1: "remat"
  moe_mlpwo: "remat"
  kv_proj: "remat"
  query_wa_proj: "remat"
  kv_wa_proj: "remat"
  mla_q: "remat"
  mla_kv: "remat"
  attention_out: "remat"
  engram: "remat"
  parameter_memory_host_offload: false
  param_scan_axis: 1
  share_kv_projections: false
  attention_sink: false
  chunk_attn_window_size: 0
  causal_block_size: 32
  attn_logits_soft_cap: 0.0
  final_logits_soft_cap: 0.0
  use_post_attn_norm: false
  use_post_ffw_norm: false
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
  q_lora_rank: 0
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  use_sliced_mla_proj: false
  o_lora_rank: 0
  o_groups: 0
  compress_ratios: []
  compressed_rope_max_timescale: 160000
  use_qk_clip: false
  qk_clip_threshold: 100.0
  fused_mlp: false
  record_internal_nn_metrics: 0
  enable_multi_tier_checkpointing: false
  multi_tier_checkpointing_backup_interval_minutes: null
  multi_tier_checkpointing_backup_interval_steps: null
  mtc_data_parallelism: 0
  enable_emergency_checkpoint: false
  local_checkpoint_directory: ""
  local_checkpoint_period: 0
  internal_compile: false
  internal_compile_num_devices: -1
  shard_mode: "auto"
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
  dcn_diloco_parallelism: 1
  dcn_sequence_parallelism: 1
  dcn_context_usp_ulysses_parallelism: 1
  dcn_context_autoregressive_parallelism: 1
  dcn_tensor_sequence_parallelism: 1
  dcn_pipeline_parallelism: 1
  dcn_expert_parallelism: 1
  dcn_autoregressive_parallelism: 1
  ici_diloco_parallelism: 1
  ici_sequence_parallelism: 1
  ici_context_usp_ulysses_parallelism: 1
  ici_context_autoregressive_parallelism: 1
  ici_tensor_sequence_parallelism: 1
  ici_autoregressive_parallelism: 1
  ici_pipeline_parallelism: 1
  ici_expert_parallelism: 1
  check_vma: false
  dense_fsdp_use_two_stage_all_gather: false
  num_vocab_tiling: 1
  vocab_tiling_ag_once: false
  expansion_factor_real_data: -1.0
  max_corpus_chars: 10000000
  train_image_column: "image"
  eval_image_column: "image"
  default_prompt: ""
  generate_padding_batch_train: false
  generate_padding_batch_eval: false
  max_segments_per_seq: -1
  enable_rampup_batch_size: false
  per_device_batch_size_start: 4.0
  per_device_batch_size_increment: 2.0
  global_rampup_samples: 500
  use_dpo: false
  grain_train_mixture_config_path: ""
  grain_packing_type: "first_fit"
  grain_per_worker_buffer_size: 1
  grain_prefetch_buffer_size: 500
  grain_worker_count_eval: 1
  grain_per_worker_buffer_size_eval: 1
  grain_ram_budget_mb: 1024
  grain_num_threads_eval: 16
  grain_prefetch_buffer_size_eval: 500
  grain_data_source_max_workers: 16
  grain_index_storage_option: null
  grain_shuffle_buffer_size: 100
  grain_use_elastic_iterator: false
  colocated_python_data_input: false
  olmo_index_path: ""
  olmo_path_remap_from: ""
  olmo_path_remap_to: ""
  olmo_apply_ngram_filter: true
  max_inflight_computations: 2
  training_objective: "causal_lm"
  block_diffusion_mask_id: -1
  block_diffusion_min_noise: 0.001
  block_diffusion_logit_alignment: "same_position"
  block_diffusion_canvas_policy: "all_masked"
  jax_debug_log_modules: ""
  upload_all_profiler_results: false
  hide_profiler_step_metric: false
  profile_cleanly: true
  profile_periodically_period: -1
  enable_tpu_profiling_options: false
  tpu_num_chips_to_profile_per_task: 1
  tpu_num_sparse_core_tiles_to_trace: 1
  tpu_num_sparse_cores_to_trace: 2
  managed_mldiagnostics: false
  managed_mldiagnostics_on_demand_profiling: true
  managed_mldiagnostics_run_group: ""
  managed_mldiagnostics_region: ""
  managed_mldiagnostics_storage_path: ""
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
  enable_diloco: false
  diloco_sync_period: 36
  diloco_outer_lr: 0.3
  diloco_outer_momentum: 0.9
  dcn_bandwidth_limit: ""
  dcn_bandwidth_burst: "10mb"
  dcn_bandwidth_latency: "50ms"
  dcn_bandwidth_interface: "eth0"
  enable_streaming_diloco: false
  num_diloco_fragments: null
  use_sequential_layers: false
  num_communication_overlapping_steps: 0
  communication_overlapping_alpha: 0.0
  use_untrainable_positional_embedding: false
  rope_linear_scaling_factor: 1.0
  local_rope_max_timescale: -1
  global_rope_max_timescale: -1
  global_rope_proportion: 0.25
  local_rope_proportion: 1.0
  max_position_embeddings: 163840
  original_max_position_embeddings: 4096
  rope_factor: 40
  beta_fast: 32
  beta_slow: 1
  mscale: 1.0
  rope_interleave: true
  rope_truncate: true
  rope_attention_scaling: false
  rope_pairwise: false
  write_estimator_result: false
  abort_on_nan_loss: true
  abort_on_inf_loss: true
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
  max_checkify: false
  enable_jax_profiler: false
  jax_profiler_port: 9999
  xprof_tpu_power_trace_level: 0
  xprof_e2e_enable_fw_throttle_event: false
  xprof_e2e_enable_fw_power_level_event: false
  xprof_e2e_enable_fw_thermal_event: false
  profile_power_events: false
  enable_checkpoint_cloud_logger: false
  enable_single_controller: false
  custom_mesh: ""
  allow_split_physical_axes: false
  optimize_mesh_for_tpu_v6e: false
  remove_size_one_mesh_axis_from_type: true
  sa_bwd_dkv_megacore: false
  sa_q_layout: "HEAD_DIM_MINOR"
  sa_k_layout: "HEAD_DIM_MINOR"
  sa_v_layout: "HEAD_DIM_MINOR"
  use_splash_scheduler: false
  ring_scan_unroll: 1
  sa_fuse_reciprocal: true
  sa_use_base2_exp: true
  local_sa_q_layout: null
  local_sa_k_layout: null
  local_sa_v_layout: null
  local_use_splash_scheduler: null
  local_sa_fuse_reciprocal: null
  local_sa_use_base2_exp: null
  experimental_sa_quant_q_fp8: false
  experimental_sa_quant_k_fp8: false
  use_max_logit_estimate: -1
  cost_estimate_flops_fwd: -1
  cost_estimate_flops_bwd: -1
  dq_reduction_steps: 0
  context_parallel_load_balance: true
  context_parallel_strategy: "all_gather"
  context_parallel_reorder_strategy: "auto"
  enable_padding_causal_mask: true
  nope_layer_interval: -1
  interleave_moe_layer_step: 1
  temperature_tuning: false
  use_multimodal: false
  use_audio: false
  freeze_vision_encoder_params: true
  freeze_audio_encoder_params: true
  dtype_mm: "float32"
  remat_policy_for_vit: "minimal"
  image_size_for_vit: 896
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
  posemb_type_for_vit: "learn"
  max_num_images_per_example: -1
  vision_output_length: -1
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
  use_mrope: false
  mrope_section: [24, 20, 20]
  position_id_per_seconds: 25
  subslice_shape: ""
  gdn_conv_kernel_dim: 4
  gdn_key_head_dim: 128
  gdn_value_head_dim: 128
  gdn_num_key_heads: 16
  gdn_num_value_heads: 32
  gdn_chunk_size: 64
  use_qk_norm_in_gdn: true
  partial_rotary_factor: 1.0
  use_tokamax_splash: false
  use_jax_splash: false
  force_q_layout: false
  mhc_expansion_rate: 1
  sinkhorn_iterations: 20
  enable_mhc_lite: false
  use_mhc_pallas_kernel: false
  mhc_pallas_kernel_fwd_block_size: 256
  mhc_pallas_kernel_bwd_block_size: 128
  engram_layers: []
  engram_max_ngram_size: 3
  engram_num_heads: 8
  engram_head_dim: 1280
  engram_vocab_bases: []
  engram_kernel_size: 4
  engram_seed: 0
  elastic_enabled: false
  elastic_backup_kind: "snapshot"
  elastic_timeout_seconds: 300
  elastic_max_retries: 10
  elastic_min_slice_count: -1
  lora.lora_module_path: ""
  lora.lora_weight_qtype: null
  lora.lora_tile_size: null
  lora.lora_restore_path: ""
  ici_tensor_transpose_parallelism: 1
  dcn_tensor_transpose_parallelism: 1
