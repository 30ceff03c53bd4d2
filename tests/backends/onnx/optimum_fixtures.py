"""Run by .ci/onnx-fixtures, in Optimum's environment: a tiny Llama in each layout, with transformers' logits."""

import sys
from pathlib import Path

import numpy as np
import torch
from optimum.exporters.onnx import export, onnx_export_from_model
from optimum.exporters.onnx.model_configs import LlamaOnnxConfig
from optimum.onnx.graph_transformations import merge_decoders
from transformers import LlamaConfig, LlamaForCausalLM

out = Path(sys.argv[1])
torch.manual_seed(0)
sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
config = LlamaConfig(
    **sizes, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.15
)
model = LlamaForCausalLM(config).eval()
tokens = torch.randint(320, (1, 60))
for layout in ("single", "pair", "merged"):
    config.save_pretrained(out / layout)
with torch.no_grad():
    np.savez(out / "expected.npz", tokens=tokens[0], logits=model(tokens).logits[0])

onnx_export_from_model(model, out / "single", task="text-generation-with-past", do_validation=False)
pair = out / "pair" / "decoder_model.onnx", out / "pair" / "decoder_with_past_model.onnx"
for path, has_past in zip(pair, (False, True), strict=True):
    export(model, LlamaOnnxConfig(config, task="text-generation", use_past=True, use_past_in_inputs=has_past), path)
merge_decoders(*pair, save_path=out / "merged" / "decoder_model_merged.onnx", strict=False)
