//! A file's documents as trees that know where each scalar is in the text.

use std::{collections::HashSet, ops::Range};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::YamlFieldError;

/// Dropping a tree is recursive.
const MAX_DEPTH: usize = 200;

/// A node, and the ID of its anchor, which is 0 if it has none.
pub struct YamlNode {
    pub anchor: usize,
    pub content: NodeContent,
}

/// What a node holds.
pub enum NodeContent {
    Scalar {
        text: String,
        style: ScalarStyle,
        bytes: Range<usize>,
    },
    List(Vec<YamlNode>),
    /// Each key is followed by its value.
    Map(Vec<YamlNode>),
    Alias,
}

/// The documents of one file.
pub struct YamlTree {
    /// Empty documents are left out.
    pub documents: Vec<YamlNode>,
    /// The anchors that an alias refers to.
    pub used_anchors: HashSet<usize>,
}

impl YamlNode {
    pub fn text(&self) -> Option<&str> {
        if let NodeContent::Scalar { text, .. } = &self.content { Some(text) } else { None }
    }

    /// The keys and values of a map.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Self)> {
        let nodes = if let NodeContent::Map(nodes) = &self.content { nodes.as_slice() } else { &[] };
        nodes.chunks_exact(2).filter_map(|entry| Some((entry[0].text()?, &entry[1])))
    }

    pub fn child(&self, key: &str) -> Option<&Self> {
        self.entries().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    pub fn items(&self) -> &[Self] {
        if let NodeContent::List(items) = &self.content { items } else { &[] }
    }

    /// Adds the text of every scalar, in the order of the file.
    pub fn collect_texts<'a>(&'a self, texts: &mut Vec<&'a str>) {
        match &self.content {
            NodeContent::Scalar { text, .. } => texts.push(text),
            NodeContent::List(nodes) | NodeContent::Map(nodes) => {
                for node in nodes {
                    node.collect_texts(texts);
                }
            }
            NodeContent::Alias => {}
        }
    }
}

impl YamlTree {
    pub fn parse(text: &str) -> Result<Self, YamlFieldError> {
        let mut tree = Self { documents: Vec::new(), used_anchors: HashSet::new() };
        let mut open: Vec<YamlNode> = Vec::new();
        for parsed in Parser::new_from_str(text) {
            // The parser's message is left out, because it may quote a Secret.
            let (event, span) = parsed.map_err(|error| YamlFieldError::Syntax { line: error.marker().line() })?;
            let finished = match event {
                Event::Scalar(text, style, anchor, _) => {
                    let bytes = span.byte_range().unwrap_or_default();
                    Some(YamlNode { anchor, content: NodeContent::Scalar { text: text.into_owned(), style, bytes } })
                }
                Event::Alias(anchor) => {
                    tree.used_anchors.insert(anchor);
                    Some(YamlNode { anchor: 0, content: NodeContent::Alias })
                }
                Event::SequenceStart(_, anchor, _) => {
                    open.push(YamlNode { anchor, content: NodeContent::List(Vec::new()) });
                    None
                }
                Event::MappingStart(_, anchor, _) => {
                    open.push(YamlNode { anchor, content: NodeContent::Map(Vec::new()) });
                    None
                }
                Event::SequenceEnd | Event::MappingEnd => open.pop(),
                _ => None,
            };
            if open.len() > MAX_DEPTH {
                return Err(YamlFieldError::Syntax { line: span.start.line() });
            }
            let Some(node) = finished else { continue };
            match open.last_mut().map(|parent| &mut parent.content) {
                Some(NodeContent::List(nodes) | NodeContent::Map(nodes)) => nodes.push(node),
                _ if node.text().is_some() => {}
                _ => tree.documents.push(node),
            }
        }
        Ok(tree)
    }
}
