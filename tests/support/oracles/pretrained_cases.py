"""A tiny model of each architecture and head, with unusual settings in their old spellings."""

TOKENS = {"vocab_size": 23, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT = TOKENS | LAYERS | STILL | {"max_position_embeddings": 20, "layer_norm_eps": 1e-3, "hidden_act": "gelu_new"}
LLAMA = TOKENS | LAYERS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
LLAMA |= {"classifier_dropout": 0.0, "rope_theta": 50.0, "max_position_embeddings": 32}
VIT = LAYERS | STILL | {"image_size": 32, "patch_size": 8, "layer_norm_eps": 1e-3}
T5 = TOKENS | {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 3}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 1}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
BART = TOKENS | {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "dropout": 0.0, "max_position_embeddings": 14}
BART |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 20, "encoder_attention_heads": 2, "decoder_attention_heads": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
TIMM = {"layers": [1, 2, 1, 1], "channels": [8, 8, 16, 16]}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
DELTA_NET |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "full_attention_interval": 2}
DELTA_NET |= {"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}}
#: These models normalize small vectors. Without it, two steps in float32 and in float64 differ by 1e-3 in transformers.
WELL_CONDITIONED = {"rms_norm_eps": 0.3}
DELTA_NET |= WELL_CONDITIONED
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
GEMMA4 = LLAMA | WELL_CONDITIONED | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"sliding_window": 4, "global_head_dim": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4 |= {"vocab_size_per_layer_input": 23, "hidden_size_per_layer_input": 3, "final_logit_softcapping": 2.0}
WHISPER = BART | {"num_mel_bins": 6, "max_source_positions": 25, "max_target_positions": 14, "classifier_proj_size": 5}
WHISPER |= {"decoder_start_token_id": 0, "begin_suppress_tokens": None}
WAV2VEC2 = TOKENS | LAYERS | {"conv_dim": [6, 10], "conv_kernel": [6, 3], "conv_stride": [4, 2], "layer_norm_eps": 1e-3}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 5}
WAV2VEC2 |= dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"), 0.0)
#: transformers' GroupNorm counts padding, so these rows have none.
WAV2VEC2 |= {"layerdrop": 0.0, "mask_time_prob": 0.0, "row_lengths": [12, 12, 12]}
TEXT = ("Model", "ForSequenceClassification", "ForTokenClassification")
ENCODER = (*TEXT, "ForMaskedLM", "ForQuestionAnswering")
IMAGE = ("Model", "ForImageClassification")

#: By the start of the classes' names: the model_type, the classes' endings, and the settings.
FAMILIES = {
    "Bert": ("bert", ENCODER, BERT),
    "Roberta": ("roberta", ENCODER, BERT | {"type_vocab_size": 1}),
    "XLMRoberta": ("xlm-roberta", ("ForMaskedLM",), BERT | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    "MPNet": ("mpnet", ENCODER, BERT),
    "Electra": ("electra", ENCODER, BERT | {"embedding_size": 6}),
    "DebertaV2": (
        "deberta-v2",
        ENCODER,
        BERT
        | {"relative_attention": True, "position_biased_input": False, "pos_att_type": "p2c|c2p", "share_att_key": True}
        | {"position_buckets": 6, "max_relative_positions": 7, "norm_rel_ebd": "layer_norm"},
    ),
    "DistilBert": (
        "distilbert",
        ENCODER,
        TOKENS
        | {
            "dim": 16,
            "n_layers": 2,
            "n_heads": 4,
            "hidden_dim": 24,
            "activation": "relu",
            "max_position_embeddings": 12,
        }
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"), 0.0),
    ),
    "ModernBert": (
        "modernbert",
        ENCODER,
        TOKENS
        | LAYERS
        | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 6, "classifier_pooling": "mean"}
        | {"global_rope_theta": 300.0, "local_rope_theta": 20.0, "cls_token_id": 0, "sep_token_id": 2},
    ),
    "GPT2": (
        "gpt2",
        (*TEXT, "LMHeadModel"),
        TOKENS
        | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 20, "n_positions": 14}
        | {"scale_attn_by_inverse_layer_idx": True}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "classifier_dropout"), 0.0),
    ),
    "Llama": ("llama", (*TEXT, "ForCausalLM"), LLAMA | {"attention_bias": True, "tie_word_embeddings": True}),
    "Mistral": ("mistral", (*TEXT, "ForCausalLM"), LLAMA | {"sliding_window": 4}),
    "Qwen2": (
        "qwen2",
        (*TEXT, "ForCausalLM"),
        LLAMA | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "head_dim": 4},
    ),
    "Qwen3": ("qwen3", (*TEXT, "ForCausalLM"), LLAMA | {"num_key_value_heads": 1, "sliding_window": 3}),
    "Qwen3VL": (
        "qwen3_vl_text",
        ("TextModel",),
        LLAMA | {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [2, 1, 1]}},
    ),
    "Gemma3": (
        "gemma3_text",
        ("TextModel", "TextForSequenceClassification", "ForCausalLM"),
        LLAMA
        | {"sliding_window": 4, "sliding_window_pattern": 2, "rope_local_base_freq": 9.0, "query_pre_attn_scalar": 5}
        | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "final_logit_softcapping": 2.0},
    ),
    "Ministral": (
        "ministral",
        ("ForCausalLM",),
        LLAMA | {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "Granite": (
        "granite",
        ("Model", "ForCausalLM"),
        LLAMA
        | {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.5}
        | {"tie_word_embeddings": True, "mlp_bias": True},
    ),
    "Olmo2": ("olmo2", (*TEXT[:2], "ForCausalLM"), LLAMA | {"attention_bias": True}),
    "Olmo3": (
        "olmo3",
        (*TEXT[:2], "ForCausalLM"),
        LLAMA
        | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
        | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}},
    ),
    "SmolLM3": (
        "smollm3",
        (*TEXT, "ForCausalLM"),
        LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    ),
    "Phi3": (
        "phi3",
        (*TEXT, "ForCausalLM"),
        LLAMA
        | {"partial_rotary_factor": 0.75, "sliding_window": 5, "embd_pdrop": 0.5}
        | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}},
    ),
    "Ministral3": (
        "ministral3",
        (*TEXT, "ForCausalLM"),
        LLAMA
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 50.0,
                "factor": 8.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            }
            | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
        },
    ),
    "Gemma2": (
        "gemma2",
        (*TEXT, "ForCausalLM"),
        LLAMA
        | {"sliding_window": 4, "query_pre_attn_scalar": 5}
        | {"attn_logit_softcapping": 0.8, "final_logit_softcapping": 2.0},
    ),
    "Gemma4": ("gemma4_text", ("TextModel", "ForCausalLM"), GEMMA4),
    "Qwen3_5": ("qwen3_5_text", ("TextModel", "TextForSequenceClassification", "ForCausalLM"), LLAMA | DELTA_NET),
    "Lfm2": (
        "lfm2",
        ("Model", "ForCausalLM"),
        LLAMA
        | {"full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4, "norm_eps": 1e-2, "tie_embedding": False}
        | {"block_ff_dim": 30, "block_multiple_of": 8, "block_ffn_dim_multiplier": 0.9},
    ),
    "Qwen3Moe": (
        "qwen3_moe",
        (*TEXT, "ForCausalLM"),
        LLAMA
        | EXPERTS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5},
    ),
    "Qwen3_5Moe": (
        "qwen3_5_moe_text",
        ("TextModel", "ForCausalLM"),
        LLAMA | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 7},
    ),
    "GraniteMoe": (
        "granitemoe",
        ("Model", "ForCausalLM"),
        LLAMA
        | {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.5}
        | {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 8, "tie_word_embeddings": True},
    ),
    "T5": ("t5", (*TEXT, "ForConditionalGeneration", "EncoderModel"), T5),
    "Bart": ("bart", (*TEXT[:2], "ForConditionalGeneration"), BART | {"scale_embedding": True}),
    "MT5": ("mt5", (*TEXT, "ForConditionalGeneration", "EncoderModel"), T5),
    "Marian": ("marian", ("Model", "MTModel"), BART | {"scale_embedding": True, "activation_function": "swish"}),
    "Whisper": ("whisper", ("Model", "ForConditionalGeneration", "ForAudioClassification"), WHISPER),
    "Wav2Vec2": ("wav2vec2", ("Model", "ForCTC", "ForSequenceClassification"), WAV2VEC2),
    "ViT": ("vit", IMAGE, VIT | {"qkv_bias": False, "num_channels": 1, "pooler_output_size": 6}),
    "Dinov2": ("dinov2", IMAGE, VIT | {"mlp_ratio": 2}),
    "ResNet": ("resnet", IMAGE, RESNET | {"downsample_in_bottleneck": True}),
}
LONGER = {"factor": 4.0, "original_max_position_embeddings": 8}
SCALINGS = {
    "linear": {"type": "linear", "factor": 2.5},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "llama3": LONGER | {"rope_type": "llama3", "low_freq_factor": 0.3, "high_freq_factor": 1.0},
    "yarn": LONGER | {"rope_type": "yarn", "beta_fast": 1.0, "beta_slow": 0.1},
    "yarn with scales": LONGER | {"type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False},
    "longrope": LONGER | {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 7]},
    "proportional": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
}
VARIANTS = {
    "BertLMHeadModel causal": ("BertModel", {"is_decoder": True}),
    "ElectraForCausalLM causal": ("ElectraModel", {"is_decoder": True, "embedding_size": 16}),
    "RobertaForCausalLM causal": ("RobertaModel", {"is_decoder": True, "pad_token_id": 0}),
    "ModernBertForMaskedLM biased": (
        "ModernBertModel",
        dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
        | {"decoder_bias": False, "hidden_activation": "silu", "classifier_activation": "quick_gelu"},
    ),
    "DebertaV2ForMaskedLM convolution": (
        "DebertaV2Model",
        {"conv_kernel_size": 3, "conv_groups": 2, "conv_act": "gelu", "share_att_key": False, "position_buckets": -1}
        | {"position_biased_input": True, "type_vocab_size": 2, "embedding_size": 10, "norm_rel_ebd": "none"},
    ),
    "DebertaV2Model keys alone": (
        "DebertaV2Model",
        {"pos_att_type": ["p2c"], "position_buckets": 16, "max_relative_positions": -1, "row_lengths": [40, 19, 3]},
    ),
    "GPT2LMHeadModel unscaled": ("GPT2Model", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    **{
        f"LlamaForCausalLM {name}": (
            "LlamaModel",
            {"rope_scaling": each, "max_position_embeddings": 10, "mlp_bias": True},
        )
        for name, each in SCALINGS.items()
    },
    "Phi3Model longrope": (
        "Phi3Model",
        {"hidden_size": 32, "original_max_position_embeddings": 8}
        | {"rope_scaling": {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 5]}},
    ),
    "Gemma3TextModel both ways": ("Gemma3TextModel", {"use_bidirectional_attention": True, "sliding_window": 6}),
    "Gemma4ForCausalLM experts": (
        "Gemma4TextModel",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 6}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 0, "num_hidden_layers": 2, "layer_types": GEMMA4["layer_types"][:2]},
    ),
    "Qwen3MoeForCausalLM balanced": (
        "Qwen3MoeModel",
        {"norm_topk_prob": True, "output_router_logits": True, "router_aux_loss_coef": 2.0, "decoder_sparse_step": 2}
        | {"num_hidden_layers": 4, "mlp_only_layers": []},
    ),
    # The gated delta rule takes 64 tokens at a time, and generation reads a prompt 32 or 128 at a time.
    "Qwen3_5ForCausalLM long": ("Qwen3_5TextModel", {"row_lengths": [134, 64, 63], "max_position_embeddings": 256}),
    "Lfm2ForCausalLM long": (
        "Lfm2Model",
        {"row_lengths": [40, 33, 32], "conv_L_cache": 2, "conv_bias": False, "tie_embedding": True},
    ),
    "T5ForConditionalGeneration gated": ("T5Model", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "MT5ForConditionalGeneration gated": ("MT5ForConditionalGeneration", {"tie_word_embeddings": False}),
    "BartForConditionalGeneration untied": ("BartModel", {"tie_word_embeddings": False, "activation_function": "mish"}),
    **{
        f"Wav2Vec2{ending} large": (
            "Wav2Vec2Model",
            {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True, "row_lengths": [12, 5, 9]}
            | {"num_conv_pos_embeddings": 5},
        )
        for ending in ("ForCTC", "ForSequenceClassification")
    },
    "Dinov2ForImageClassification gated": ("Dinov2Model", {"use_swiglu_ffn": True, "use_mask_token": False}),
    "ResNetForImageClassification basic": (
        "ResNetModel",
        {"layer_type": "basic", "hidden_act": "silu", "downsample_in_first_stage": True},
    ),
}

CASES = {
    stem + ending: {"model_type": model_type, "architectures": [stem + ending], **settings}
    for stem, (model_type, endings, settings) in FAMILIES.items()
    for ending in endings
}
CASES |= {name: CASES[like] | {"architectures": name.split()[:1]} | each for name, (like, each) in VARIANTS.items()}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
#: By class: the model_type, the case of the text model, and the other settings.
MULTIMODAL = {
    "Gemma3ForConditionalGeneration": (
        "gemma3",
        "Gemma3ForCausalLM",
        {"vision_config": TOWER | {"image_size": 8}, "mm_tokens_per_image": 4},
    ),
    "Gemma4ForConditionalGeneration": (
        "gemma4",
        "Gemma4ForCausalLM",
        {"vision_config": TOWER | {"head_dim": 4, "num_key_value_heads": 2, "position_embedding_size": 4}},
    ),
    "Mistral3ForConditionalGeneration": (
        "mistral3",
        "Ministral3ForCausalLM",
        {"vision_config": TOWER, "tie_word_embeddings": False},
    ),
    "Qwen3_5ForConditionalGeneration": (
        "qwen3_5",
        "Qwen3_5ForCausalLM",
        {
            "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4},
            "tie_word_embeddings": True,
        },
    ),
}
for name, (model_type, text, settings) in MULTIMODAL.items():
    text_config = {key: value for key, value in CASES[text].items() if key != "architectures"}
    CASES[name] = {"model_type": model_type, "architectures": [name], "text_config": text_config, **settings}
CASES |= {
    f"TimmWrapperForImageClassification {name}": {"architecture": name, "num_classes": 5, "model_args": TIMM | more}
    | {"pretrained_cfg": {"input_size": [3, 44, 52], "num_classes": 5}}
    for name, more in {
        "resnet18": {},
        "resnet26t": {"stem_width": 8},
        "resnext50d_32x4d": {"cardinality": 2, "base_width": 16},
    }.items()
}
