"""The types of the metadata keys that llama.cpp reads. It refuses a key of any other type.

They are those that the gguf package's writer gives. For a list, the type is that of its items.
"""

import re

# A name that starts with a dot follows the model's architecture. A star is any one part.
_KEYS = {
    "float32": """
        .activation_sparsity_scale .attn_logit_softcapping .embedding_scale .expert_group_scale
        .expert_weights_scale .final_logit_softcapping .logit_scale .residual_scale
        .router_logit_softcapping .swiglu_clamp_(exp|shexp) .rope.freq_base(_swa)?
        .attention.(clamp_kqv|max_alibi_bias|(group_norm|layer_norm|layer_norm_rms)_epsilon)
        .attention.(output_|temperature_)?scale .rope.scale_linear
        .rope.scaling.(alpha|attn_factor|factor)
        .rope.scaling.yarn_(attn_factor|beta_fast|beta_slow|ext_factor|log_multiplier)
        clip.(audio|vision).attention.layer_norm_epsilon clip.vision.image_(mean|std)
        general.sampling.(min_p|mirostat_eta|mirostat_tau|penalty_repeat|temp|top_p)
        general.sampling.xtc_(probability|threshold)
        tokenizer.ggml.scores xielu.(alpha_n|alpha_p|beta|eps)
    """,
    "uint32": """
        .altup.(active_idx|num_inputs) .attention.*_lora_rank
        .attention.(head_count|head_count_kv|group_norm_groups|relative_buckets_count)
        .attention.(shared_kv_layers|sliding_window|temperature_length)
        .attention.(key|value)_length(_mla|_swa)? .attention.indexer.(head_count|key_length|top_k)
        .(decoder_|leading_dense_)?block_count .(context|features)_length .decoder_start_token_id
        .(convnext|posnet).(block_count|embedding_length) .embedding_length(_out|_per_layer_input)?
        .(expert_|expert_chunk_|expert_shared_)?feed_forward_length
        .expert_(group_|group_used_|shared_|used_)?count .expert_gating_func .experts_per_group
        .full_attention_interval .interleave_moe_layer_step .kda.head_dim .moe_latent_size
        .(moe_every_n|n_deepstack|nextn_predict|rescale_every_n)_layers .pooling_type
        .rope.dimension_count(_swa)? .rope.scaling.original_context_length .shortconv.l_cache
        .ssm.(conv_kernel|group_count|inner_size|state_size|time_step_rank)
        .time_(decay|mix)_extra_dim .token_shift_count .vocab_size .wkv.head_size .*_feat_(in|out)
        clip.(audio|vision).(attention.head_count|block_count|projection_dim)
        clip.(audio|vision).(embedding|feed_forward)_length
        clip.audio.(chunk_size|conv_kernel_size|max_pos_emb|num_mel_bins)
        clip.audio.projector.(downsample_rate|head_count|stack_factor|window_size)
        clip.vision.(image|patch|preproc_image|spatial_merge|window)_size
        clip.vision.(image_(max|min)_pixels|preproc_(max|min)_tiles|n_wa_pattern)
        clip.vision.(projector.scale_factor|sam.(block_count|embedding_length|head_count))
        general.(alignment|base_model.count|dataset.count|file_type|quantization_version)
        tokenizer.ggml.(*_token_id|token_type_count)
    """,
    "int32": """
        .rope.dimension_sections general.sampling.(mirostat|penalty_last_n|top_k)
        split.tensors.count tokenizer.ggml.token_type
    """,
    "uint16": "split.(count|no)",
    "uint8": "tokenizer.ggml.precompiled_charsmap",
    "bool": """
        .attention.causal .expert_weights_norm .rope.scaling.finetuned .ssm.dt_b_c_rms .swin_norm
        .use_parallel_residual clip.has_(audio|vision)_encoder clip.use_(gelu|silu)
        clip.vision.is_deepstack_layers diffusion.shift_logits
        tokenizer.ggml.(add_(bos|eos|sep)_token|add_space_prefix|remove_extra_whitespaces)
    """,
    "string": """
        .rope.scaling.type .tensor_data_layout clip.(audio.|vision.)?projector_type
        general.(architecture|basename|finetune|quantized_by|sampling.sequence|size_label|type)
        general.(base_model.*.|dataset.*.|source.)?(author|description|doi|name|organization)
        general.(base_model.*.|dataset.*.|source.)?(repo_url|url|uuid|version)
        general.license(.link|.name)? tokenizer.chat_template(.*)? tokenizer.ggml.(model|pre)
    """,
}
_PATTERNS = {
    kind: re.compile("|".join(names.split()).replace(".", r"\.").replace("*", "[^.]+"))
    for kind, names in _KEYS.items()
}


def type_of(key: str, architecture: object) -> str | None:
    scope, dot, rest = key.partition(".")
    names = (key, dot + rest) if scope == architecture else (key,)
    found = (kind for kind, known in _PATTERNS.items() if any(map(known.fullmatch, names)))
    return next(found, None)
