from quantum.cli.main import main

main(prog_name="quantum")
