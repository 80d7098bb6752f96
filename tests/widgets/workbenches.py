"""Using a Workbench's controls, without a browser."""


def attach(panel, action, variable, **fields):
    panel.hook_form.edit()
    for name, value in {"action": action, "variable": variable, **fields}.items():
        panel.hook_form.controls[name].value = value
    panel.hook_form.attach_button.click()
