from hfmarl.cli.main import app

app(prog_name="hfmarl")
