from fxcompress.cli.main import main

main()
