"""Chat templates get the dialect of Jinja that they were written in, inside a sandbox."""

from datetime import datetime

import pytest

from pdserve.router.text.templates.chat_template import ChatTemplate, RenderError

MESSAGES = [{"role": "developer", "content": "<é>"}, {"role": "user", "content": "b"}]


def render(source, **variables):
    template = ChatTemplate(source, {"bos_token": "<s>"})
    return template.render(MESSAGES, add_generation_prompt=True, variables=variables)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% if true %}\nx\n  {% endif %}\ny\n", "x\ny"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "<é>"),
        ("{{ messages[0] | tojson }}", '{"role": "system", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "<é>b"),
        ("{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ add_generation_prompt }}", "<s>TrueTrue"),
    ],
)
def test_templates_render_as_in_transformers(source, text):
    assert render(source) == text


def test_templates_can_read_the_date():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_the_developer_role_stays_where_the_template_knows_it():
    assert render("{{ messages[0].role }}") == "system"
    assert render("{{ messages[0].role == 'developer' }}") == "True"


def test_variables_reach_the_template_but_cannot_replace_the_messages():
    assert render("{{ think }} {{ messages | length }}", think=False, messages=[]) == "False 2"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_oversteps_raises_one_kind_of_error(source, cause):
    with pytest.raises(RenderError, match=cause):
        render(source)


def test_a_template_cannot_be_made_to_loop_for_long():
    template = ChatTemplate("{% for a in x %}{% for b in x %}{% endfor %}{% endfor %}", {}, max_cpu_s=0.05)
    with pytest.raises(RenderError, match="processor time"):
        template.render(MESSAGES, add_generation_prompt=True, variables={"x": "a" * 2**19})
