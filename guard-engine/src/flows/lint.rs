//! Warns of valid Colang that is most likely a mistake, after which a rule would never apply.

use super::dialogue::{CALL, GROWTH, MESSAGE, REPLY, USER};
use super::program::{EventForm, Operation, Program};

impl Program {
    pub(super) fn warnings(&self) -> Vec<String> {
        let roots = [self.main, self.input_rails, self.output_rails, self.tool_rails];
        let active = (0..self.flows.len()).filter(|&flow| self.flows[flow].is_active);
        let mut used: Vec<_> = roots.into_iter().flatten().chain(active).collect();
        let mut done = 0;
        while let Some(&flow) = used.get(done) {
            done += 1;
            for operation in self.flows[flow].operations() {
                if let Operation::Start { call, .. } | Operation::Activate(call) = operation
                    && !used.contains(&call.flow)
                {
                    used.push(call.flow);
                }
            }
        }

        let mut warnings = Vec::new();
        for (number, flow) in self.flows.iter().enumerate() {
            let Some(file) = flow.file else { continue };
            let mut warn =
                |warning| warnings.push(format!("{}: `{}` {warning}", self.files[file], flow.name));
            if !used.contains(&number) {
                warn("never runs, since nothing starts or activates it".to_owned());
            }
            for name in &flow.unset {
                warn(format!("reads ${name}, which nothing sets"));
            }
            for operation in flow.operations() {
                let Operation::Match(EventForm { of: None, name, fields }) = operation else {
                    continue;
                };
                match self.fields_of(name) {
                    Sent::Never => warn(format!("waits for {name}, which nothing sends")),
                    Sent::With(known) => {
                        for (field, _) in fields.iter().filter(|(key, _)| !known.contains(&&**key))
                        {
                            warn(format!("waits for {name} with `{field}`, which it never has"));
                        }
                    }
                    Sent::WithAnyFields => {}
                }
            }
        }
        warnings
    }

    fn fields_of(&self, event: &str) -> Sent<'_> {
        let mut fields = match event {
            USER => Some(vec!["final_transcript", "intent"]),
            MESSAGE => Some(vec!["role", "text"]),
            CALL => Some(vec!["name", "arguments"]),
            GROWTH => Some(vec!["text", "delta"]),
            REPLY => Some(vec!["text"]),
            _ if ["UnhandledEvent", "Flow", "Action", "Never"]
                .iter()
                .any(|word| event.contains(word)) =>
            {
                return Sent::WithAnyFields;
            }
            _ => None,
        };
        for operation in self.flows.iter().flat_map(|flow| flow.operations()) {
            if let Operation::Send(form) = operation
                && *form.name == *event
            {
                fields.get_or_insert_default().extend(form.fields.iter().map(|(key, _)| &**key));
            }
        }
        fields.map_or(Sent::Never, Sent::With)
    }
}

enum Sent<'a> {
    Never,
    With(Vec<&'a str>),
    /// The machine's own events have the arguments of a flow or an action.
    WithAnyFields,
}
