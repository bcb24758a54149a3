//! Translates the statements and expressions of the kernel subset of Rust to C++.

use quote::ToTokens;
use syn::{
    Block, Expr, ExprForLoop, ExprIf, ExprMatch, Lit, Local, Member, Pat, RangeLimits, Stmt, UnOp,
};

use crate::items::translate_type;

/// C++ source, or a message that quotes the unsupported Rust.
pub type Translation = Result<String, String>;

pub fn reject<T>(syntax: &impl ToTokens) -> Result<T, String> {
    Err(format!("`{}` is outside the kernel subset of Rust", syntax.to_token_stream()))
}

/// The state of one function's translation.
#[derive(Default)]
pub struct FunctionTranslator {
    /// The Rust and C++ name of each variable in scope. C++ names are unique, since Rust may shadow.
    variables: Vec<(String, String)>,
    variable_count: usize,
}

impl FunctionTranslator {
    /// Brings the variable of `pattern` into scope, and returns its C++ name.
    pub fn declare(&mut self, pattern: &Pat) -> Translation {
        match pattern {
            Pat::Ident(pattern) => Ok(self.declare_name(&pattern.ident.to_string())),
            Pat::Wild(_) => Ok(self.declare_name("unused")),
            _ => reject(pattern),
        }
    }

    fn declare_name(&mut self, name: &str) -> String {
        self.variable_count += 1;
        let unique_name = format!("{name}_{}", self.variable_count);
        self.variables.push((name.into(), unique_name.clone()));
        unique_name
    }

    /// With `returns_value`, the block's tail expression becomes a `return` statement.
    pub fn translate_block(&mut self, block: &Block, returns_value: bool) -> Translation {
        let (outer_variable_count, mut source) = (self.variables.len(), String::from("{\n"));
        for (index, statement) in block.stmts.iter().enumerate() {
            source += &match statement {
                Stmt::Local(local) => self.translate_let(local)?,
                Stmt::Expr(expression, semicolon) => {
                    let is_tail = semicolon.is_none() && index + 1 == block.stmts.len();
                    self.translate_statement(expression, returns_value && is_tail)?
                }
                _ => return reject(statement),
            };
            source.push('\n');
        }
        self.variables.truncate(outer_variable_count);
        Ok(source + "}")
    }

    fn translate_let(&mut self, local: &Local) -> Translation {
        let Some(initializer) = &local.init else { return reject(local) };
        let value = self.translate_expression(&initializer.expr)?;
        match &local.pat {
            Pat::Type(typed) => Ok(format!(
                "{} {} = {value};",
                translate_type(&typed.ty)?,
                self.declare(&typed.pat)?
            )),
            Pat::Slice(slice) => {
                let array = self.declare_name("");
                let mut source = format!("auto {array} = {value};");
                for (index, element) in slice.elems.iter().enumerate() {
                    source += &format!(" auto {} = {array}[{index}];", self.declare(element)?);
                }
                Ok(source)
            }
            pattern => Ok(format!("auto {} = {value};", self.declare(pattern)?)),
        }
    }

    fn translate_statement(&mut self, expression: &Expr, returns_value: bool) -> Translation {
        Ok(match expression {
            Expr::If(ExprIf { cond, then_branch, else_branch, .. }) => {
                let otherwise = match else_branch {
                    Some((_, branch)) => self.translate_statement(branch, returns_value)?,
                    None => "{}".into(),
                };
                let condition = self.translate_expression(cond)?;
                format!(
                    "if ({condition}) {} else {otherwise}",
                    self.translate_block(then_branch, returns_value)?
                )
            }
            Expr::Block(block) => self.translate_block(&block.block, returns_value)?,
            Expr::ForLoop(for_loop) => self.translate_for(for_loop)?,
            Expr::Loop(body) => format!("for (;;) {}", self.translate_block(&body.body, false)?),
            Expr::Return(value) => match &value.expr {
                Some(value) => format!("return {};", self.translate_expression(value)?),
                None => "return;".into(),
            },
            Expr::Continue(_) => "continue;".into(),
            _ if returns_value => format!("return {};", self.translate_expression(expression)?),
            _ => format!("{};", self.translate_expression(expression)?),
        })
    }

    /// `for` over `a..b`, `(a..b).step_by(n)` or `(a..b).rev()`.
    fn translate_for(&mut self, for_loop: &ExprForLoop) -> Translation {
        let (range, adapter) = match &*for_loop.expr {
            Expr::MethodCall(call) => match &*call.receiver {
                Expr::Paren(range) => (&*range.expr, Some(call)),
                other => return reject(other),
            },
            range => (range, None),
        };
        let Expr::Range(syn::ExprRange {
            start: Some(start),
            end: Some(end),
            limits: RangeLimits::HalfOpen(_),
            ..
        }) = range
        else {
            return reject(range);
        };
        let (start, end) = (self.translate_expression(start)?, self.translate_expression(end)?);
        let outer_variable_count = self.variables.len();
        let index = self.declare(&for_loop.pat)?;
        let header = match adapter {
            // Unrolling a loop whose bound is a named constant keeps its arrays in registers.
            None if end.chars().all(|c| c.is_ascii_uppercase() || c == '_') => {
                format!("#pragma unroll\nfor (usize {index} = {start}; {index} < {end}; {index}++)")
            }
            None => format!("for (usize {index} = {start}; {index} < {end}; {index}++)"),
            Some(call) if call.method == "rev" => {
                format!("for (usize {index} = {end}; {index}-- > {start};)")
            }
            // A strided loop is bound by memory latency, and unrolling overlaps its loads.
            Some(call) if call.method == "step_by" => {
                let step = self.translate_list(&call.args)?;
                format!(
                    "#pragma unroll 4\nfor (usize {index} = {start}; {index} < {end}; {index} += {step})"
                )
            }
            Some(call) => return reject(call),
        };
        let body = self.translate_block(&for_loop.body, false)?;
        self.variables.truncate(outer_variable_count);
        Ok(format!("{header} {body}"))
    }

    pub fn translate_expression(&mut self, expression: &Expr) -> Translation {
        Ok(match expression {
            Expr::Lit(literal) => translate_literal(&literal.lit)?,
            Expr::Path(path) => {
                let name = join_path(&path.path, "::");
                let variable =
                    self.variables.iter().rev().find(|(rust_name, _)| *rust_name == name);
                match variable {
                    Some((_, unique_name)) => unique_name.clone(),
                    None if name.starts_with("f32") || name.starts_with("f64") => {
                        join_path(&path.path, "_")
                    }
                    None => name,
                }
            }
            Expr::Paren(inner) => self.translate_expression(&inner.expr)?,
            Expr::Reference(inner) => self.translate_expression(&inner.expr)?,
            Expr::Unary(unary) => match (unary.op, self.translate_expression(&unary.expr)?) {
                (UnOp::Deref(_), operand) => operand,
                (UnOp::Not(_), operand) => format!("negate({operand})"),
                (_, operand) => format!("(-{operand})"),
            },
            Expr::Binary(binary) => {
                let left = self.translate_expression(&binary.left)?;
                format!(
                    "({left} {} {})",
                    binary.op.to_token_stream(),
                    self.translate_expression(&binary.right)?
                )
            }
            Expr::Assign(assignment) => {
                let left = self.translate_expression(&assignment.left)?;
                format!("{left} = {}", self.translate_expression(&assignment.right)?)
            }
            Expr::Cast(cast) => {
                format!(
                    "(({}){})",
                    translate_type(&cast.ty)?,
                    self.translate_expression(&cast.expr)?
                )
            }
            Expr::Call(call) => {
                let Expr::Path(function) = &*call.func else { return reject(call) };
                let type_arguments = match function.path.segments.last().map(|last| &last.arguments)
                {
                    Some(syn::PathArguments::AngleBracketed(types)) => {
                        format!("<{}>", types.args.to_token_stream())
                    }
                    _ => String::new(),
                };
                let (name, arguments) =
                    (join_path(&function.path, "_"), self.translate_list(&call.args)?);
                format!("fn_{name}{type_arguments}({arguments})")
            }
            Expr::MethodCall(call) => {
                let arguments =
                    self.translate_list([&*call.receiver].into_iter().chain(&call.args))?;
                format!("method_{}({arguments})", call.method)
            }
            Expr::Field(field) => {
                format!(
                    "{}.{}",
                    self.translate_expression(&field.base)?,
                    name_member(&field.member)
                )
            }
            Expr::Index(index) => {
                let array = self.translate_expression(&index.expr)?;
                format!("{array}[{}]", self.translate_expression(&index.index)?)
            }
            Expr::Array(array) => format!("make_array({})", self.translate_list(&array.elems)?),
            Expr::Repeat(repeat) => {
                let length = self.translate_expression(&repeat.len)?;
                format!("repeat<{length}>({})", self.translate_expression(&repeat.expr)?)
            }
            Expr::Struct(literal) if literal.rest.is_none() => {
                let mut source = format!("[&] {{ {} value;", join_path(&literal.path, "::"));
                for field in &literal.fields {
                    let value = self.translate_expression(&field.expr)?;
                    source += &format!(" value.{} = {value};", name_member(&field.member));
                }
                source + " return value; }()"
            }
            Expr::If(ExprIf { cond, then_branch, else_branch: Some((_, otherwise)), .. }) => {
                let (condition, value) =
                    (self.translate_expression(cond)?, self.translate_value_block(then_branch)?);
                format!("({condition} ? {value} : {})", self.translate_expression(otherwise)?)
            }
            Expr::Block(block) => self.translate_value_block(&block.block)?,
            Expr::Match(choice) => self.translate_match(choice)?,
            _ => return reject(expression),
        })
    }

    fn translate_value_block(&mut self, block: &Block) -> Translation {
        match &block.stmts[..] {
            [Stmt::Expr(value, None)] => self.translate_expression(value),
            _ => Ok(format!("[&] {}()", self.translate_block(block, true)?)),
        }
    }

    /// A `match` on the variants of an enum without fields.
    fn translate_match(&mut self, choice: &ExprMatch) -> Translation {
        let (scrutinee, mut source) = (self.translate_expression(&choice.expr)?, String::new());
        for (index, arm) in choice.arms.iter().enumerate() {
            let (Pat::Path(variant), None) = (&arm.pat, &arm.guard) else { return reject(arm) };
            let value = self.translate_expression(&arm.body)?;
            source += &if index + 1 == choice.arms.len() {
                value
            } else {
                format!("{scrutinee} == {} ? {value} : ", join_path(&variant.path, "::"))
            };
        }
        Ok(format!("({source})"))
    }

    fn translate_list<'a>(&mut self, items: impl IntoIterator<Item = &'a Expr>) -> Translation {
        let items = items.into_iter().map(|item| self.translate_expression(item));
        Ok(items.collect::<Result<Vec<_>, _>>()?.join(", "))
    }
}

/// A float without a suffix becomes a `Literal`, which takes the type of the other operand.
fn translate_literal(literal: &Lit) -> Translation {
    let (digits, suffix) = match literal {
        Lit::Bool(flag) => return Ok(flag.value.to_string()),
        Lit::Float(float) if float.suffix().is_empty() => {
            return Ok(format!("Literal{{{}}}", float.base10_digits()));
        }
        Lit::Float(float) => (float.base10_digits(), float.suffix()),
        Lit::Int(integer) => (integer.base10_digits(), integer.suffix()),
        _ => return reject(literal),
    };
    Ok(if suffix.is_empty() { digits.into() } else { format!("(({suffix}){digits})") })
}

fn join_path(path: &syn::Path, separator: &str) -> String {
    path.segments
        .iter()
        .map(|segment| segment.ident.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

fn name_member(member: &Member) -> String {
    match member {
        Member::Named(name) => name.to_string(),
        Member::Unnamed(index) => format!("_{}", index.index),
    }
}
