from compiler.cli import npufit_command

npufit_command()
