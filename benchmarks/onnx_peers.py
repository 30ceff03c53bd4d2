"""The other ONNX engines, as a script that needs nothing of pronk's, since Optimum has an environment of its own.

python onnx_peers.py genai|optimum FOLDER THREADS     answers each line of [prompt, count] with the seconds that it took
"""

import json
import sys
import time


def open_genai(path, threads):
    import onnxruntime_genai as genai

    config = genai.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(prompt, count):
        params = genai.GeneratorParams(model)
        params.set_search_options(do_sample=False, min_length=len(prompt) + count, max_length=len(prompt) + count)
        generator = genai.Generator(model, params)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0)[len(prompt) :])

    return generate


def open_optimum(path, threads):
    import onnxruntime
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    torch.set_num_threads(1)  # its idle threads would spin against ONNX Runtime's
    model = ORTModelForCausalLM.from_pretrained(path, session_options=options)
    model.embed_size_per_head = getattr(model.config, "head_dim", None) or model.embed_size_per_head  # wrong for Qwen3

    def generate(prompt, count):
        ids = torch.tensor([prompt])
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)[0, len(prompt) :]

    return generate


def main(engine, path, threads):
    generate = {"genai": open_genai, "optimum": open_optimum}[engine](path, int(threads))
    for line in sys.stdin:
        prompt, count = json.loads(line)
        began = time.perf_counter()
        assert len(generate(prompt, count)) == count
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
