"""DeepSpeed's configs as plans, and its grids."""

import json
import re

import pytest
import torch
from helpers import TinyResNet, mlp, op_names, relative_error, shared_file, slow
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import prompts, tiny
from torch import nn

import fxcompress
from fxcompress import KeepLayers, Plan, PlanError, Quantize
from fxcompress.formats.packing import pack, unpack
from fxcompress.training import convert, prepare

EXAMPLES = {
    "bert/ds_config.json": set(),
    "bert/ds_config_W1A8_Qgroup64_fp16.json": {"binary"},
    "bert/ds_config_W1A8_Qgroup64_fp32.json": {"binary"},
    "bert/XTC/ds_config_W1A8_Qgroup1_fp32.json": {"binary"},
    "bert/XTC/ds_config_layer_reduction_fp16.json": set(),
    "bert/ZeroQuant/ds_config_W8A8_Qgroup48_fp32.json": {"int8"},
    "cifar/ds_config.json": set(),
    "gpt2/ds_config.json": set(),
    "gpt2/ds_config_W4or8A8_Qgroup64_fp16.json": {"int4", "int8"},
    "gpt2/ds_config_W8A8_Qgroup64_fp32.json": {"int8"},
}
QUICK = ["gpt2/ds_config_W4or8A8_Qgroup64_fp16.json", "cifar/ds_config.json"]


def example(name):
    return shared_file(f"reference/deepspeed-configs/{name}")


def model_for(name):
    if name.startswith("cifar"):
        return TinyResNet().eval(), {"x": torch.randn(2, 3, 4, 4)}
    return tiny(name.partition("/")[0], 12 if "reduction" in name or "TEMPLATE" in name else 1), prompts(
        5, 7, side="right"
    )


def trained_and_converted(model, config, batch, steps=2):
    trainable = prepare(model, config, example_inputs=batch)
    optimizer = torch.optim.Adam(trainable.parameters(), 1e-3)
    for _ in range(steps):
        trainable(**batch)[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    small = convert(trainable)
    assert relative_error(small(**batch)[0], trainable(**batch)[0].detach()) < 0.01
    return small


def technique(shared=(), **groups):
    return {"shared_parameters": {"enabled": True, **dict(shared)}, "different_groups": groups}


def config(**sections):
    return {"train_batch_size": 32, "compression_training": sections}


def weights(bits, modules, start_bits=None):
    return {"params": {"start_bits": start_bits or bits, "target_bits": bits}, "modules": modules}


def test_every_example_is_read():
    folder = example("")
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.json")} == EXAMPLES.keys()
    for name, kinds in EXAMPLES.items():
        plan = Plan.parse(example(name))
        assert Plan.parse(json.loads(json.dumps(plan.to_dict()))) == plan
        steps = plan.for_model(model_for(name)[0]).steps
        assert {step.format_for(64, 64).scheme for step in steps if isinstance(step, Quantize)} == kinds
        assert [step.layers for step in steps if isinstance(step, KeepLayers)] == [(1, 3, 5, 7, 9, 11)] * (
            "reduction" in name
        )


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in EXAMPLES])
def test_every_example_compiles_and_trains(name):
    model, batch = model_for(name)
    compiled = fxcompress.compile(model, example(name), example_inputs=batch)
    for small in (compiled, trained_and_converted(model, example(name), batch)):
        assert {layer.format for layer in small.report.layers} - {None} == EXAMPLES[name]
        assert bool(small.plan.steps) != ("enables no compression" in str(small.report))


@pytest.mark.parametrize(("name", "layers"), [("ds_config_structural_pruning", 2), slow("ds_config", 12)])
def test_the_templates_run_with_everything_on(name, layers):
    values = {"Q_GROUP": 64, "W_BIT1": 4, "W_BIT2": 2, "A_BIT1": 8, "A_BIT2": 4, "S_DENSE_RATIO": 0.4}
    values |= {
        "R_DENSE_RATIO": 0.6,
        "H_DENSE_RATIO": 0.6,
        "BATCH_SIZE_PER_GPU": 1,
        "LAYER_REDUCTION_ENABLE": layers > 2,
    }
    pruning = {"OFFSET": 0, "OFFSET_END": 2, "OFFSET_STRIDE": 1, "BLOCK_PATTERN": "4x1"}
    values |= {
        f"SPARSE_PRUNING_{key}": each
        for key, each in (pruning | {"EXCLUDED_MODULES": ["classifier", "pooler"]}).items()
    }
    text = example(f"bert/{name}_TEMPLATE.json.in").read_text().replace("2000", "1")
    filled = json.loads(
        re.sub(r"(?<=:)\s*[A-Z]\w+", lambda found: json.dumps(values.get(found[0].strip(), True)), text)
    )
    model, batch = tiny("bert", layers), prompts(5, 7, side="right")
    compiled, trained = (
        fxcompress.compile(model, filled, example_inputs=batch),
        trained_and_converted(model, filled, batch),
    )
    for report in (compiled.report, trained.report):
        assert {(each.unit, len(each.kept)) for each in report.pruned if each.removed} - {("layers", 5)} == {
            ("heads", 3),
            ("neurons", 77),
        }
    assert "one-shot" in str(compiled.report)
    assert "one-shot" not in str(trained.report)


@pytest.mark.parametrize("method", ["l1", "topk"])
def test_channel_pruning_follows_the_spec(method):
    model, batch = model_for("cifar")
    group = {
        "params": {"dense_ratio": 0.28},
        "modules": ["layer1.0.conv1"],
        "related_modules": [["layer1.0.conv2", "layer1.0.bn1"]],
    }
    plan = config(channel_pruning=technique({"method": method, "schedule_offset": 1}, cp1=group))
    [entry] = trained_and_converted(model, plan, batch).report.pruned
    assert (entry.name, len(entry.kept), entry.method) == ("layer1.0.conv1", 5, method)
    if method == "l1":
        assert entry.kept == sorted(model.layer1[0].conv1.weight.abs().sum((1, 2, 3)).topk(5).indices.tolist())
    group["related_modules"] = [["layer1.1.conv2"]]
    with pytest.raises(PlanError, match="listed as related"):
        fxcompress.compile(model, plan, example_inputs=batch)


def test_patterns_name_the_students_layers():
    reduction = {"enabled": True, "module_name_prefix": "bert.encoder.layer", "teacher_layer": [1, 3]}
    plan = Plan.parse(
        config(layer_reduction=reduction, weight_quantization=technique(a=weights(4, ["layer.1.output", "gone"])))
    )
    resolved = plan.for_model(tiny("bert", 4))
    assert resolved.steps[1].include == ("^bert.encoder.layer.3.output.dense.weight",)
    assert "'gone' matches no" in resolved.notes[0]
    with pytest.raises(PlanError, match="Pass the teacher"):
        plan.for_model(tiny("bert", 2))


def test_differences_are_reported_and_the_plan_is_saved(tmp_path):
    shared = {"quantization_type": "asymmetric", "schedule_ofset": 5}
    plan = config(
        activation_quantization=technique(shared, a={"params": {"bits": 4}}),
        row_pruning={"different_groups": {"a": {"modules": ["("]}}},
    )
    small = fxcompress.compile(mlp(), plan, example_inputs=torch.randn(2, 64))
    assert op_names(small).count("fxcompress.quantized_linear") == 2
    for note in ("Did you mean 'schedule_offset'", "symmetric, with 8 bits", "2 more layers have 8 bits"):
        assert note in str(small.report)
    fxcompress.save(small, tmp_path)
    assert fxcompress.load(tmp_path).plan == small.plan


def test_the_backend_takes_the_steps_in_place_of_the_config():
    plan = Plan.parse(config(weight_quantization=technique(a=weights(8, "*"))))
    with pytest.raises(PlanError, match="for_model"):
        fxcompress.backend(plan)
    model, x = mlp(), torch.randn(2, 64)
    with torch.no_grad():
        found = torch.compile(model, backend=fxcompress.backend(plan.for_model(model)))(x)
    torch.testing.assert_close(found, fxcompress.compile(model, plan)(x))


def test_the_sparse_attention_section_is_a_step():
    section = {"mode": "bigbird", "block": 16, "num_local_blocks": 4, "num_random_blocks": 1}
    assert Plan.parse({"fp16": {"enabled": True}, "sparse_attention": section}).steps == (
        fxcompress.SparseAttention(**section),
    )


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (config(weight_quantization=technique(a=weights(4, ["("]))), "modules.0: .*regular expression"),
        (config(weight_quantization=technique(a=weights(8, ["0"], 4))), "start_bits is below"),
        (config(weight_quantization=technique(a=weights(12, ["0"]))), "target_bits: .* 8"),
        (config(weight_quantization=technique(a=weights(8, ["0"]), b=weights(4, "*"))), "'a' and 'b' both match '0'"),
        (config(weight_quantization=technique(a=weights(8, ["dense"]))), "match no .* named '2'"),
        (config(weight_quantization=technique({"quantization_type": "asymmetric"}, a=weights(2, "*"))), "symmetric"),
        (config(row_pruning=technique(a={"params": {}})), "a.params.dense_ratio: Field required"),
        (
            config(activation_quantization=technique({"range_calibration": "static"}, a={"params": {"bits": 8}})),
            "needs data",
        ),
        ({"compresion_training": {}, "fp16": {}}, "Did you mean 'compression_training'"),
        ({"quantize": {}, "sparse_attention": {}}, "under 'steps'"),
        ({"compression_training": [1]}, "compression_training: "),
    ],
)
def test_mistakes_are_named(plan, message):
    with pytest.raises(PlanError, match=message):
        fxcompress.compile(mlp(), plan)


@given(st.sampled_from([1, 2, 3, 4, 6, 8]), st.sampled_from([1, 2, 12, 24]), st.booleans())
def test_the_grid_is_deepspeeds_but_for_the_scales_precision(bits, groups, symmetric):
    symmetric, weight = symmetric or bits < 3, torch.randn(12, 64)
    step = Quantize(
        type="ternary" if bits == 2 else "int", bits=bits, groups=groups, symmetric=symmetric, method="deepspeed"
    )
    format = step.format_for(*weight.shape)
    found, expected = (
        step.grid_for(format).values(weight, format),
        fxcompress.fake_quantize(weight, groups, bits, symmetric),
    )
    step_size = 2 * weight.abs().max() / 2**bits
    assert (found - expected).abs().max() <= (1.01 * step_size + weight.abs().max() / 256 if bits > 2 else 0.01)
    assert relative_error(found, weight) == pytest.approx(relative_error(expected, weight), rel=0.25)
    assert all(len(each.unique()) <= 2**bits for each in found.view(groups, -1))


@given(
    st.sampled_from(
        [{"type": each} for each in ("binary", "ternary", "fp8")]
        + [{"bits": bits, "symmetric": each} for bits in (2, 3, 4, 5, 8) for each in (True, False)]
    ),
    st.sampled_from([{}, {"group": 32}, {"groups": 1}, {"groups": 5}, {"groups": 50}]),
    st.sampled_from([1e-42, 1e-30, 1, 1e30]),
    st.sampled_from([0, 3, -3]),
)
def test_the_packed_weight_is_exactly_what_training_saw(number, grouping, scale, offset):
    weight, step = (torch.randn(18, 70) + offset) * scale, Quantize(**number, **grouping, method="deepspeed")
    weight[3], weight[4] = 0, scale
    format = step.format_for(*weight.shape)
    values = step.grid_for(format).values(weight, format)
    assert values.isfinite().all()
    assert torch.equal(unpack(pack(step.grid_for(format).quantized(weight, format)), format).dequantize(), values)


def test_groups_that_straddle_rows_end_at_the_nearest():
    small = fxcompress.compile(
        nn.Linear(64, 50), config(weight_quantization=technique({"quantize_groups": 8}, a=weights(4, "*")))
    )
    small(torch.randn(2, 64))
    assert small.report.layers[0].methods == ("deepspeed grid in about 8 groups",)
