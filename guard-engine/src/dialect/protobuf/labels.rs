//! All of a message but its tensors, as members of a JSON object.

use serde_json::{Map, Value, json};

use super::schema::{Parameter, ParameterValue, Parameters};
use super::{KserveMessage, ProtobufError, assign};

impl KserveMessage {
    pub(super) fn labels(&self) -> Value {
        let inference = &self.inference;
        let mut labels = json!({
            "model": inference.model_name,
            "model_version": inference.model_version,
            "id": inference.id,
            "parameters": to_json(&inference.parameters),
        });
        let of_tensors = inference.tensors.iter().map(|tensor| &tensor.parameters);
        if of_tensors.clone().any(|parameters| !parameters.is_empty()) {
            labels["tensor_parameters"] = of_tensors.map(to_json).collect();
        }
        if !self.requested.is_empty() {
            let outputs = self.requested.iter();
            labels["outputs"] = outputs
                .map(|output| json!({"name": output.name, "parameters": to_json(&output.parameters)}))
                .collect();
        }
        if !self.error.is_empty() {
            labels["error"] = self.error.as_str().into();
        }
        labels
    }

    pub(super) fn follow_labels(&mut self, labels: &Value) -> Result<(), ProtobufError> {
        let inference = &mut self.inference;
        for (key, text) in [
            ("model", &mut inference.model_name),
            ("model_version", &mut inference.model_version),
            ("id", &mut inference.id),
            ("error", &mut self.error),
        ] {
            self.is_changed |= assign(text, labels[key].as_str().unwrap_or_default().to_owned());
        }
        self.is_changed |= follow(&mut inference.parameters, &labels["parameters"])?;
        for (index, tensor) in inference.tensors.iter_mut().enumerate() {
            self.is_changed |= follow(&mut tensor.parameters, &labels["tensor_parameters"][index])?;
        }
        for (index, output) in self.requested.iter_mut().enumerate() {
            let edited = &labels["outputs"][index];
            output.name = edited["name"].as_str().unwrap_or_default().to_owned();
            follow(&mut output.parameters, &edited["parameters"])?;
        }
        Ok(())
    }
}

fn to_json(parameters: &Parameters) -> Value {
    let member = |(key, parameter): (&String, &Parameter)| {
        let value = match &parameter.value {
            Some(ParameterValue::Bool(flag)) => json!(flag),
            Some(ParameterValue::Int64(number)) => json!(number),
            Some(ParameterValue::Uint64(number)) => json!(number),
            Some(ParameterValue::Double(number)) => json!(number),
            Some(ParameterValue::Text(text)) => json!(text),
            None => Value::Null,
        };
        (key.clone(), value)
    };
    parameters.iter().map(member).collect::<Map<_, _>>().into()
}

/// Keys and texts may have been masked, and numbers set to 0. Returns whether any has.
fn follow(parameters: &mut Parameters, edited: &Value) -> Result<bool, ProtobufError> {
    let Some(members) = edited.as_object() else {
        return Ok(assign(parameters, Parameters::new()));
    };
    if members.len() != parameters.len() {
        return Err(ProtobufError::Ambiguous);
    }
    let member = |(old, (key, new)): (&Parameter, (&String, &Value))| {
        let value = match (&old.value, new) {
            (_, Value::String(text)) => Some(ParameterValue::Text(text.clone())),
            (Some(ParameterValue::Int64(_)), _) if new == 0 => Some(ParameterValue::Int64(0)),
            (Some(ParameterValue::Uint64(_)), _) if new == 0 => Some(ParameterValue::Uint64(0)),
            (Some(ParameterValue::Double(_)), _) if new == 0 => Some(ParameterValue::Double(0.0)),
            (old, _) => old.clone(),
        };
        (key.clone(), Parameter { value })
    };
    let followed = parameters.values().zip(members).map(member).collect();
    Ok(assign(parameters, followed))
}
