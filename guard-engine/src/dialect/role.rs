//! What a table can say of a JSON path.

/// What a field is. A table lists what is known to be safe or known to be text; any other field
/// is [`PathRole::Unlisted`] or [`PathRole::Complete`], and is trusted with nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum PathRole {
    /// The field's strings are text that may go on in the next event, and its numbers are token
    /// ids.
    Unlisted,
    /// The field is like [`PathRole::Unlisted`], but its strings end within their event.
    Complete,

    /// The field is a complete text that the model has written.
    Text(Kind),
    /// The field is a piece of the text with this name. Paths that share a name continue one text.
    Delta(&'static str, Kind),
    /// The field is either a piece of the answer or all of it so far; only the next events tell.
    Growing,
    /// The field holds a tool call's complete arguments: JSON in a string, or a value whose numbers
    /// count too.
    Json,
    /// The field is a piece of a tool call's arguments.
    JsonDelta,
    /// The field is the request's own text and settings, sent back. Its numbers stay.
    Echo,

    /// The field is the text again as logprobs or ids, one element a token. Emptied once anything
    /// is masked.
    Tokens,
    /// Inside [`PathRole::Tokens`], the field is an object whose keys are tokens.
    TokenKeys,
    /// The field lists what the one token of this event might have been, by rank. Emptied like the
    /// others.
    Alternatives,
    /// The field is something that the prompt or the text could be rebuilt from. It is also emptied
    /// if the prompt holds what the rules for replies mask.
    Shadow,
    /// The field is the text as speech, in base64. Emptied once anything is masked.
    Audio,

    /// The field is a file or a vector. Its numbers stay, and so does a long run of base64.
    Payload,
    /// The field is the server's own word or id. A rule that happened to match it would break the
    /// protocol, so it is left alone if it is short and has no spaces.
    Label,
    /// The field is usage, a timing or an index, or an object of those. A list inside it is not
    /// covered.
    Count,
    /// The field holds strings that a client has attached to its request, among which a server may
    /// put its own.
    Metadata,

    /// The field tells which choice, item or block the enclosing element belongs to.
    Choice,
    /// The field tells the enclosing element from others of its choice.
    Index,
    /// Unless the field is empty, the choice has ended.
    Finish,
    /// The field ends the choice likewise, and holds the complete answer.
    FinalText,
    /// Unless the field is empty, generation has failed.
    Error,
    /// The field is the type of the event.
    EventType,

    /// The field is an object whose members belong together. What lies below it keeps its role.
    Object(Object),
    /// The field is the type of the enclosing [`Object::Item`]. The first row whose pattern fits
    /// wins.
    ItemType(&'static [(&'static str, Item)]),
    /// If the field is true, the enclosing [`Object::Item`] is a control token, which no client
    /// shows.
    Special,
    /// The field is a part of the enclosing call or tensor.
    Member(Member),

    /// In a request, the field is a label that names the model.
    Model,
    /// In a request, the field names the application's user.
    User,
    /// In a request, the field says what form the reply is to have.
    Format,
    /// In a request, the field is a stop string.
    Stop,
    /// In a request, the field is a flag.
    Switch(Switch),
    /// In a request, a number here is a token of the prompt.
    Ids,
    /// In a request, the field is the prompt as vectors.
    Embeds,
}

/// What a text is for.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Reasoning,
    Answer,
    /// The text is said beside the answer or in its place, such as a refusal or the words of a
    /// speech.
    #[serde(rename = "other")]
    Aside,
    /// The text is a segment or a word of a transcript. It repeats a part of the answer.
    #[serde(rename = "other")]
    Segment,
    #[serde(rename = "other")]
    ToolName,
    #[serde(rename = "arguments")]
    ToolInput,
    /// The text lies at a path that no table lists.
    #[serde(rename = "other")]
    Unlisted,
    /// This is the request's own text or the server's, and not the model's.
    #[serde(rename = "other")]
    Echo,
    /// The text is spelled by logprobs or their alternatives.
    #[serde(rename = "other")]
    Tokens,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Object {
    /// The object is one of several answers. Without a [`PathRole::Choice`], its position tells
    /// which.
    Choice,
    /// The object is a content block or an output item. Its [`PathRole::ItemType`] tells what it
    /// is.
    Item,
    /// The object is a complete tool call.
    Call,
    /// The object is a piece of a tool call.
    CallDelta,
    /// The enclosing call has this member if its input is free text.
    CustomCall,
    /// The object is a tensor of the KServe protocol.
    Tensor,
}

/// What an item is, where that changes how its members are read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Item {
    Call(Form),
    /// The item's answer is text of this kind instead.
    Text(Kind),
}

/// The form of a tool call.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Form {
    Function,
    /// The call's input is free text.
    Custom,
    /// The call is to a tool of the server's own, which the request does not declare by name.
    Builtin,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Member {
    CallId,
    /// This member stands for the call's id, and for its item's, where those are missing.
    SpareCallId,
    ToolName,
    /// This member names the group of tools that the name belongs to.
    Namespace,
    /// This member is the type of a built-in call, which stands for its name.
    CallType,
    Arguments,
    TensorName,
    Datatype,
    Shape,
    Data,
    /// This member says how many bytes the tensor takes after the JSON.
    BinarySize,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Switch {
    /// This flag asks for generation that outlives the connection.
    Background,
    /// `false` asks for a reply in token ids alone.
    Detokenize,
    /// This flag asks for a count of tokens at the end of a stream.
    Usage,
    /// Any word but `tokens` asks for text, on a route that gives ids by default.
    OutputMode,
}

impl PathRole {
    /// Returns the role in a reply that is one document, whose texts are all complete.
    pub(super) fn in_document(self) -> Self {
        match self {
            Self::Unlisted => Self::Complete,
            Self::Delta(_, Kind::ToolName) => Self::Member(Member::ToolName),
            Self::Delta(_, kind) => Self::Text(kind),
            Self::Growing => Self::Text(Kind::Answer),
            Self::JsonDelta => Self::Json,
            Self::Object(Object::CallDelta) => Self::Object(Object::Call),
            role => role,
        }
    }

    /// Where dialects disagree on a path of a document, the role that reads more wins.
    pub(super) fn outranks(self, earlier: Self) -> bool {
        // A label may be a number too, so it suits both: one dialect's date is another's count.
        (earlier.yields() && !self.yields()) || (earlier, self) == (Self::Count, Self::Label)
    }

    fn yields(self) -> bool {
        matches!(
            self,
            Self::Complete | Self::Echo | Self::Label | Self::Count | Self::Text(Kind::Aside)
        )
    }

    pub(super) fn is_of_call(self) -> bool {
        match self {
            Self::Object(object) => object != Object::Tensor,
            Self::Member(member) => {
                matches!(member, Member::CallId | Member::ToolName | Member::Namespace)
            }
            Self::Text(kind) | Self::Delta(_, kind) => {
                matches!(kind, Kind::ToolName | Kind::ToolInput)
            }
            role => matches!(role, Self::Json | Self::JsonDelta | Self::ItemType(_) | Self::Index),
        }
    }

    /// Returns the role of a member or an element that has none of its own.
    #[inline]
    pub(super) fn inherited(self, is_element: bool) -> Self {
        match self {
            Self::Text(_) | Self::Delta(..) | Self::Growing if is_element => self,
            Self::Member(Member::Data) if is_element => self,
            Self::Member(Member::Shape) => Self::Payload,
            Self::Unlisted | Self::Delta(..) | Self::Growing => Self::Unlisted,
            Self::Count | Self::Metadata if !is_element => self,
            Self::Json | Self::JsonDelta | Self::Echo | Self::Payload | Self::Stop => self,
            Self::Tokens | Self::Alternatives | Self::Shadow | Self::Audio => self,
            Self::TokenKeys => Self::Tokens,
            _ => Self::Complete,
        }
    }
}

impl Kind {
    /// Returns the order in which a choice produces its texts. Moving on settles those left behind.
    /// Only what the model is known to have written has a place in it.
    #[inline]
    pub(crate) fn phase(self) -> Option<u8> {
        match self {
            Self::Reasoning => Some(0),
            Self::Answer | Self::Aside | Self::Segment => Some(1),
            Self::ToolName => Some(2),
            Self::ToolInput => Some(3),
            Self::Unlisted | Self::Echo | Self::Tokens => None,
        }
    }

    /// What records call the field that has such a text.
    pub(crate) fn field(self) -> &'static str {
        match self {
            Self::Answer => "answer",
            Self::Reasoning => "reasoning",
            Self::ToolInput => "arguments",
            Self::Tokens => "logprobs",
            Self::Aside | Self::Segment | Self::ToolName | Self::Unlisted | Self::Echo => "other",
        }
    }

    #[inline]
    pub(crate) fn is_generated(self) -> bool {
        self.phase().is_some()
    }
}
