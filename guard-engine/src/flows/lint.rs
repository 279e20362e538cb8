//! What is valid Colang and most likely a slip, after which a rule would silently never apply.

use super::dialogue::{CALL, GROWTH, MESSAGE, REPLY, USER};
use super::program::{Deed, EventForm, Program};

impl Program {
    pub(super) fn warnings(&self) -> Vec<String> {
        let roots = [self.main, self.input_rails, self.output_rails, self.tool_rails];
        let active = (0..self.flows.len()).filter(|&flow| self.flows[flow].is_active);
        let mut used: Vec<_> = roots.into_iter().flatten().chain(active).collect();
        let mut done = 0;
        while let Some(&flow) = used.get(done) {
            done += 1;
            for deed in self.flows[flow].deeds() {
                if let Deed::Start { call, .. } | Deed::Activate(call) = deed
                    && !used.contains(&call.flow)
                {
                    used.push(call.flow);
                }
            }
        }

        let mut warnings = Vec::new();
        for (number, flow) in self.flows.iter().enumerate() {
            let Some(file) = flow.file else { continue };
            let mut say =
                |warning| warnings.push(format!("{}: `{}` {warning}", self.files[file], flow.name));
            if !used.contains(&number) {
                say("never runs, since nothing starts or activates it".to_owned());
            }
            flow.unset.iter().for_each(|name| say(format!("reads ${name}, which nothing sets")));
            for deed in flow.deeds() {
                let Deed::Match(EventForm { of: None, name, fields }) = deed else { continue };
                match self.fields_of(name) {
                    Sent::Never => say(format!("waits for {name}, which nothing sends")),
                    Sent::With(known) => {
                        for (field, _) in fields.iter().filter(|(own, _)| !known.contains(&&**own))
                        {
                            say(format!("waits for {name} with `{field}`, which it never has"));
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
                .any(|own| event.contains(own)) =>
            {
                return Sent::WithAnyFields;
            }
            _ => None,
        };
        for deed in self.flows.iter().flat_map(|flow| flow.deeds()) {
            if let Deed::Send(own) = deed
                && *own.name == *event
            {
                fields.get_or_insert_default().extend(own.fields.iter().map(|(key, _)| &**key));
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
