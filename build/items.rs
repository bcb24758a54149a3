//! Translates the constants, types and functions of the kernel subset of Rust to C++.
//!
//! Everything lands in one namespace. A function `name` becomes `fn_name`, and a method becomes an
//! overload of `method_name` that takes the receiver first.

use std::fmt::Write;

use syn::{Fields, FnArg, GenericParam, ImplItem, Item, ItemStruct, ReturnType, Signature, Type};

use crate::expressions::{FunctionTranslator, Translation, reject};

/// C++ source, in sections that make the order of the Rust functions irrelevant.
#[derive(Default)]
pub struct TranslationUnit {
    constants: String,
    types: String,
    prototypes: String,
    functions: String,
}

impl TranslationUnit {
    pub fn into_source(self) -> String {
        [self.constants, self.types, self.prototypes, self.functions].concat()
    }

    pub fn add_items(&mut self, items: &[Item]) -> Result<(), String> {
        items.iter().try_for_each(|item| self.add_item(item))
    }

    fn add_item(&mut self, item: &Item) -> Result<(), String> {
        match item {
            Item::Use(_) | Item::Trait(_) => {}
            Item::Const(item) => {
                let value = FunctionTranslator::default().translate_expression(&item.expr)?;
                let value_type = translate_type(&item.ty)?;
                let _ = writeln!(self.constants, "#define {} (({value_type}){value})", item.ident);
            }
            Item::Enum(item) => {
                let variants: Vec<_> = item.variants.iter().map(|v| v.ident.to_string()).collect();
                let _ = writeln!(
                    self.types,
                    "enum class {} {{ {} }};",
                    item.ident,
                    variants.join(", ")
                );
            }
            Item::Struct(item) => self.types += &translate_struct(item)?,
            Item::Fn(item) => self.add_function(&item.sig, &item.block, None)?,
            Item::Impl(item) => {
                let receiver_type = translate_type(&item.self_ty)?;
                for member in &item.items {
                    let ImplItem::Fn(method) = member else { return reject(member) };
                    self.add_function(&method.sig, &method.block, Some(&receiver_type))?;
                }
            }
            _ => return reject(item),
        }
        Ok(())
    }

    fn add_function(
        &mut self,
        signature: &Signature,
        body: &syn::Block,
        receiver_type: Option<&str>,
    ) -> Result<(), String> {
        let mut translator = FunctionTranslator::default();
        let parameters = signature.inputs.iter().map(|input| match (input, receiver_type) {
            (FnArg::Receiver(receiver), Some(receiver_type)) => {
                let is_mutable = receiver.reference.is_some() && receiver.mutability.is_some();
                Ok(format!("{receiver_type}{} self", if is_mutable { "&" } else { "" }))
            }
            (FnArg::Typed(parameter), _) => Ok(format!(
                "{} {}",
                translate_type(&parameter.ty)?,
                translator.declare(&parameter.pat)?
            )),
            _ => reject(input),
        });
        let parameters = parameters.collect::<Result<Vec<_>, _>>()?.join(", ");
        let template = match signature.generics.params.first() {
            Some(GenericParam::Type(parameter)) => format!("template <class {}> ", parameter.ident),
            Some(other) => return reject(other),
            None => String::new(),
        };
        let return_type = match &signature.output {
            ReturnType::Default => "void".into(),
            ReturnType::Type(_, return_type) => translate_type(return_type)?,
        };
        let prefix = if receiver_type.is_some() { "method" } else { "fn" };
        let head =
            format!("{template}INLINE {return_type} {prefix}_{}({parameters})", signature.ident);
        let body = translator.translate_block(body, return_type != "void")?;
        let _ = writeln!(self.prototypes, "{head};");
        let _ = writeln!(self.functions, "{head} {body}");
        Ok(())
    }
}

fn translate_struct(item: &ItemStruct) -> Translation {
    let mut fields = String::new();
    for (index, field) in item.fields.iter().enumerate() {
        let name = match (&item.fields, &field.ident) {
            (Fields::Named(_), Some(name)) => name.to_string(),
            _ => format!("_{index}"),
        };
        let _ = write!(fields, "{} {name}; ", translate_type(&field.ty)?);
    }
    Ok(format!("struct {} {{ {fields}}};\n", item.ident))
}

/// Tables and slices are deduced: a table's C++ type holds its width, strides and storage.
pub fn translate_type(rust_type: &Type) -> Translation {
    match rust_type {
        Type::Path(path) => match path.path.segments.last().map(|last| last.ident.to_string()) {
            Some(name) if name == "Input" || name == "Output" => Ok("auto".into()),
            Some(name) => Ok(name),
            None => reject(rust_type),
        },
        Type::Reference(reference) if matches!(*reference.elem, Type::Slice(_)) => {
            Ok("auto".into())
        }
        Type::Reference(reference) if reference.mutability.is_some() => {
            Ok(format!("{}&", translate_type(&reference.elem)?))
        }
        Type::Array(array) => {
            let length = FunctionTranslator::default().translate_expression(&array.len)?;
            Ok(format!("Array<{}, {length}>", translate_type(&array.elem)?))
        }
        _ => reject(rust_type),
    }
}
