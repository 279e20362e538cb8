//! JSON paths and their roles, as a trie.

use super::role::{Object, PathRole};

/// A path is keys joined by dots, `[]` for each element of an array, and `{a,b}` for either.
pub(super) type Row = (&'static str, PathRole);

pub(crate) struct Table {
    nodes: Vec<Node>,
    /// This is false where nothing is generated, as in a request: numbers stay, and strings stand
    /// alone.
    pub(super) distrusts_unlisted: bool,
}

#[derive(Default)]
struct Node {
    role: Option<PathRole>,
    object: Option<Object>,
    /// Members are listed by key; an array's elements are under [`ELEMENTS`].
    children: Vec<(String, NodeId)>,
}

#[derive(Clone, Copy)]
pub(super) struct NodeId(usize);

impl Table {
    pub(super) const ROOT: NodeId = NodeId(0);

    /// `root` is the role of all that no row covers. Of two rows for one path the first wins,
    /// unless the second outranks it.
    pub(super) fn new(
        root: PathRole,
        rows: impl Iterator<Item = (impl AsRef<str>, PathRole)>,
    ) -> Self {
        let nodes = vec![Node { role: Some(root), ..Node::default() }];
        let mut table = Self { nodes, distrusts_unlisted: root != PathRole::Echo };
        for (pattern, role) in rows {
            for path in expand(pattern.as_ref()) {
                let path = path.replace(ELEMENTS, ".[]");
                let keys = path.split('.').filter(|key| !key.is_empty());
                let id = keys.fold(Self::ROOT, |node, key| table.insert(node, key));
                let node = &mut table.nodes[id.0];
                match role {
                    PathRole::Object(object) => node.object = node.object.or(Some(object)),
                    _ if node.role.is_none_or(|first| role.outranks(first)) => {
                        node.role = Some(role)
                    }
                    _ => {}
                }
            }
        }
        table
    }

    #[inline]
    pub(super) fn role(&self, node: NodeId) -> Option<PathRole> {
        self.nodes[node.0].role
    }

    #[inline]
    pub(super) fn object(&self, node: NodeId) -> Option<Object> {
        self.nodes[node.0].object
    }

    /// Letter case is ignored, as Go's JSON reader does.
    #[inline]
    pub(super) fn member(&self, node: NodeId, key: &[u8]) -> Option<NodeId> {
        let mut children = self.nodes[node.0].children.iter();
        children
            .find(|(name, _)| name.as_bytes().eq_ignore_ascii_case(key))
            .map(|(_, child)| *child)
    }

    pub(super) fn elements(&self, node: NodeId) -> Option<NodeId> {
        self.member(node, ELEMENTS.as_bytes())
    }

    /// Returns the node of an element, if this one is a list of calls or items and nothing else.
    #[inline]
    pub(super) fn lone_element(&self, node: NodeId) -> Option<NodeId> {
        let [(name, element)] = &self.nodes[node.0].children[..] else { return None };
        let is_call =
            matches!(self.object(*element), Some(Object::Call | Object::CallDelta | Object::Item));
        (name == ELEMENTS && is_call).then_some(*element)
    }

    fn insert(&mut self, node: NodeId, key: &str) -> NodeId {
        self.member(node, key.as_bytes()).unwrap_or_else(|| {
            let child = NodeId(self.nodes.len());
            self.nodes.push(Node::default());
            self.nodes[node.0].children.push((key.to_owned(), child));
            child
        })
    }
}

/// Returns every path that a pattern stands for.
pub(super) fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.to_owned()] };
    let (choices, after) = rest.split_once('}').unwrap_or((rest, ""));
    let each = |choice: &str| expand(&format!("{before}{}{after}", choice.trim()));
    choices.split(',').flat_map(each).collect()
}

const ELEMENTS: &str = "[]";
