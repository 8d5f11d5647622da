"""The intermediate representation. `nodes` defines it, and `builder` is the way to make it."""

from arrkernel.ir.builder import Builder, OpenSweep, variable_like
from arrkernel.ir.checker import MalformedIR, check_program
from arrkernel.ir.effects import Aliases, Effects, effects, params_at_risk, written_params
from arrkernel.ir.interpreter import CheckFailed, interpret
from arrkernel.ir.nodes import (
    Accumulate,
    Alloc,
    Block,
    Check,
    Fold,
    If,
    Load,
    Loop,
    Node,
    Op,
    Operator,
    Program,
    Scan,
    Segment,
    Stmt,
    Store,
    Sweep,
    View,
    variables_of,
    walk,
)
from arrkernel.ir.operators import primitive
from arrkernel.ir.ops import OPS
from arrkernel.ir.printer import listing, show
from arrkernel.ir.rewrite import Rewriter, apply, inline
from arrkernel.ir.term import Term
from arrkernel.ir.values import (
    BOOL,
    DTYPES,
    FALSE,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    ONE,
    TRUE,
    ZERO,
    Array,
    Atom,
    Binder,
    Const,
    Poly,
    Value,
    Var,
    dense_strides,
    index,
    product,
    total,
)
