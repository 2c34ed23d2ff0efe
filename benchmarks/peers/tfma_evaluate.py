"""TensorFlow Model Analysis scores a classifier by month: tfma_evaluate.py MODEL RECORDS OUTPUT."""

import json
import sys
import time

from google.protobuf import text_format
from tensorflow_model_analysis.api import model_eval_lib
from tensorflow_model_analysis.proto import config_pb2

CONFIG = """
model_specs {
  model_type: "tf_generic" signature_name: "predict" label_key: "fraud" prediction_key: "logistic"
}
metrics_specs { metrics { class_name: "AUC" } metrics { class_name: "BinaryCrossentropy" } }
slicing_specs {}
slicing_specs { feature_keys: "month" }
"""

model, records, output = sys.argv[1:]
config, imports = text_format.Parse(CONFIG, config_pb2.EvalConfig()), time.process_time()
result = model_eval_lib.run_model_analysis(
    model_eval_lib.default_eval_shared_model(model, eval_config=config),
    config,
    data_location=records,
    output_path=output,
    pipeline_options=model_eval_lib.beam.options.pipeline_options.PipelineOptions(
        ["--runner=FnApiRunner"]
    ),
)
overall = result.get_metrics_for_slice()
loss = overall["binary_crossentropy"]["doubleValue"]
print(json.dumps({"imports": imports, "log_loss": loss, "slices": len(result.slicing_metrics) - 1}))
