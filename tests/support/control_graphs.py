"""Loops, branches and functions, in ONNX's text syntax."""

BODY = "body = b (int64 i, bool go, double[] h) => (bool on, double[] next"


CONTROL_GRAPHS = {
    "counted": f'y = Loop(five, "", x) <{BODY}) {{ on = Identity(go) p = Mul(h, w) next = Sin(p) }}>',
    "reads its counter": f"""last, y = Loop(three, yes, x) <{BODY}, double[] row) {{
        on = Identity(go) chosen = Gather(w, i) row = Mul(h, chosen) next = Sin(row) }}>""",
    "grows": f'y = Loop(three, "", x) <{BODY}) {{ on = Identity(go) p = Sin(w) next = Concat <axis = 0> (h, p) }}>',
    "while on its counter": f"""last, y = Loop(huge, yes, x) <{BODY}, double[] row) {{
        on = Less(i, three) next = Mul(h, w) row = Sin(next) }}>""",
    "ends early on data": f"""y = Loop(five, yes, x) <{BODY}) {{
        p = Mul(w, w) next = Add(h, p) s = ReduceSum <keepdims = 0> (next) on = Less(s, limit) }}>""",
    "never starts": f"p = Mul(x, w) y = Loop(five, no, p) <{BODY}) {{ on = Identity(go) next = Mul(h, w) }}>",
    "nested": f"""y = Loop(three, "", x) <{BODY}) {{ on = Identity(go)
        next = Loop(three, "", h) <body = c (int64 j, bool a, double[] g) => (bool b, double[] n) {{
            b = Identity(a) p = Mul(g, w) n = Sin(p) }}> }}>""",
    "the other branch is NaN": """s = ReduceSum <keepdims = 0> (w) c = Less(s, limit)
        y = If(c) <then_branch = t () => (double[] a) { a = Mul(x, w) },
                   else_branch = e () => (double[] b) { n = Sub(w, limit) b = Sqrt(n) }>""",
}


LOOP_CONSTANTS = {"three": 3, "five": 5, "huge": 2**63 - 1, "yes": True, "no": False, "limit": 9.0}


FUNCTIONS = """
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Block <slope: float = 0.25> (x, w, bias) => (y, same) {
    p = MatMul(x, w) y = local.Act <a: float = @slope> (p) same = Identity(x) }
<domain: "local", opset_import: ["" : 21]>
Act <a> (p) => (y) { h = LeakyRelu <alpha: float = @a> (p) y = Tanh(h) }
"""
